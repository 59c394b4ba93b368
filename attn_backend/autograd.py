"""Attention as one node for autograd: a `torch.library` operator wherever PyTorch may be watching,
as under `torch.compile`, and otherwise a plain function, which takes far less host time.
"""

from __future__ import annotations

from typing import Any, get_type_hints

import torch

from attn_backend import replays
from attn_backend.call import attend, readable, resolve
from attn_backend.checks import as_tensor, check_one_device
from attn_backend.kernels.cards import describe
from attn_backend.kernels.gradients import Gradients, sink_gradient
from attn_backend.kernels.selection import select_backward
from attn_backend.keywords import (
    TENSOR_KEYWORDS,
    Keywords,
    new_lse,
    new_output,
)
from attn_backend.modes import is_watched, refuse_tangent, transforms_active
from attn_backend.spec import Operands

_SCHEMA_TYPES = {
    torch.Tensor | None: "Tensor?",
    int | None: "SymInt?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str | None: "str?",
}
KEYWORDS_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(Keywords).items()
)
_DESCALES = ("q_descale", "k_descale", "v_descale")
_FACTORS = {"softmax_scale": "request_scales"} | {x: x for x in ("alibi_slopes", *_DESCALES)}


def needs_gradient(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keywords: Keywords) -> bool:
    """Whether autograd must record the call. Raises if a factor that gets no gradient wants one."""
    if not torch.is_grad_enabled():
        return False
    for name, field in _FACTORS.items():
        if (factor := getattr(keywords, field)) is not None and _learns(factor):
            raise ValueError(
                f"{name} requires a gradient, which attention does not give; detach it"
            )
    return q.requires_grad or k.requires_grad or v.requires_grad or _learns(keywords.sinks)


def check_differentiable(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keywords: Keywords
) -> None:
    """Raise now what the backward pass would raise later."""
    if (obstacle := _obstacle(k, keywords)) is None:
        return
    for name, tensor in (("q", q), ("k", k), ("v", v), ("sinks", keywords.sinks)):
        if _learns(tensor):
            raise ValueError(
                f"{name} requires a gradient, and attention has no backward pass with "
                f"{obstacle}; detach it or call under torch.no_grad()"
            )


def _learns(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _obstacle(k: torch.Tensor, keywords: Keywords) -> str | None:
    if keywords.block_table is not None or keywords.indices is not None:
        return "a paged cache"
    if k.dtype.itemsize == 1:
        return "FP8 inputs"
    for name in _DESCALES:
        if getattr(keywords, name) is not None:
            return name
    return None


def differentiably(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keywords: Keywords
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE."""
    if is_watched(q, k, v, keywords.sinks):
        return _through_operator(q, k, v, keywords)
    return _Attention.apply(q, k, v, keywords.sinks, keywords)


def _through_operator(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keywords: Keywords
) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        return _attention(q, k, v, *keywords)
    except RuntimeError:
        # The dispatcher refuses a wrong type in its own words. These raise ours, if one applies.
        for name in TENSOR_KEYWORDS:
            if (value := getattr(keywords, name)) is not None:
                as_tensor(name, value)
        resolve(Operands(q, k, v, new_output(q, v, keywords.kv_format)), keywords)
        raise


@torch.library.custom_op(
    "attn_backend::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {KEYWORDS_SCHEMA}) -> (Tensor, Tensor)",
)
def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = attend(q, k, v, Keywords(*rest), return_lse=True)
    assert lse is not None
    return out, lse


def _new_results(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    keywords = Keywords(*rest)
    check_one_device(q=q, k=k, v=v, **keywords._asdict())
    return new_output(q, v, keywords.kv_format), new_lse(q)


def attention_backward(
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *rest: Any,
) -> tuple[torch.Tensor, ...]:
    """The gradients of q, k and v, and `Gradients.delta`.

    `out` and `lse` may cover more keys than `k`. The result is then these keys' share.
    """
    backward = _backward_operator if _needs_operator(q, k, v, d_out, d_lse) else _backward
    return backward(d_out, d_lse, out, lse, q, k, v, *rest)


def _needs_operator(q: torch.Tensor, *others: torch.Tensor | None) -> bool:
    return is_watched(q, *others) or q.is_meta or torch.is_grad_enabled()


def _backward(
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *rest: Any,
) -> tuple[torch.Tensor, ...]:
    gradients = _gradients(d_out, d_lse, Operands(q, k, v, out, lse), Keywords(*rest), None)
    return gradients.q, gradients.k, gradients.v, gradients.delta


def _gradients(
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    operands: Operands,
    keywords: Keywords,
    d_sinks: torch.Tensor | None,
) -> Gradients:
    """`d_sinks` is filled, if it is given."""
    q, k, v, _, lse = operands
    if (obstacle := _obstacle(k, keywords)) is not None:
        raise ValueError(f"attention has no backward pass with {obstacle}; detach its inputs")
    assert lse is not None
    if not lse.is_contiguous():
        operands = operands._replace(lse=lse.contiguous())
    d_lse = None if d_lse is None else d_lse.contiguous()
    ordered = keywords.deterministic or torch.are_deterministic_algorithms_enabled()
    results = _new(q), _new(k), _new(v), _new(lse), d_sinks
    gradients = Gradients(d_out, d_lse, *results, ordered)
    tensors, options = keywords.split()
    replays.run(
        _fill_gradients,
        operands,
        keywords,
        gradients,
        tensors=(*operands, d_out, d_lse, *tensors),
        results=results,
        options=(*options, ordered),
    )
    return gradients


def _new(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def _fill_gradients(operands: Operands, keywords: Keywords, gradients: Gradients) -> None:
    call = resolve(operands, keywords)
    if not operands.q.numel() or not call.batch.requests:
        gradients.clear()
        return
    gradients = gradients._replace(out=readable(gradients.out))
    backward = select_backward(describe(operands.q.device), call.problem, keywords.kernel)
    backward(call.problem, call.limits, call.batch, call.scoring, call.operands, gradients)


_backward_operator = torch.library.custom_op(
    "attn_backend::attention_backward",
    _backward,
    mutates_args=(),
    schema=(
        "(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
        f"{KEYWORDS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
)


@_backward_operator.register_fake
def _new_gradients(
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    *rest: Any,
) -> tuple[torch.Tensor, ...]:
    return tuple(map(_new, (*rest[:3], lse)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    tensors = 3 + len(TENSOR_KEYWORDS)
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.scalars = inputs[tensors:]


def _differentiate(
    ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    """The gradients of q, k, v and the sinks."""
    if transforms_active():
        for name, gradient in (("the output's gradient", d_out), ("the LSE's gradient", d_lse)):
            if gradient is not None:
                refuse_tangent("attention", name, gradient)
    out, lse, q, k, v, *tensors = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    keywords = Keywords(*tensors, *ctx.scalars)
    sinks = keywords.sinks
    if _needs_operator(q, k, v, d_out, d_lse):
        d_q, d_k, d_v, delta = _backward_operator(d_out, d_lse, out, lse, q, k, v, *keywords)
        return d_q, d_k, d_v, None if sinks is None else sink_gradient(sinks, lse, delta)
    # Autograd casts it to the sinks' dtype.
    d_sinks = None if sinks is None else torch.empty_like(sinks, dtype=torch.float32)
    gradients = _gradients(d_out, d_lse, Operands(q, k, v, out, lse), keywords, d_sinks)
    return gradients.q, gradients.k, gradients.v, d_sinks


def _differentiate_operator(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *d_qkv, d_sinks = _differentiate(ctx, *gradients)
    return *d_qkv, *(d_sinks if name == "sinks" else None for name in Keywords._fields)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        keywords: Keywords,
    ) -> tuple[Any, ...]:
        results = attend(q, k, v, keywords, return_lse=True)
        ctx.set_materialize_grads(False)
        _remember(ctx, (q, k, v, *keywords), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_differentiate(ctx, *gradients), None


_attention.register_fake(_new_results)
_attention.register_autograd(_differentiate_operator, setup_context=_remember)
