"""Turn one call's keywords into the records of `spec`, and run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attn_backend.cache_write import store
from attn_backend.checks import (
    ALIGNMENT,
    AtLeast,
    as_tensor,
    check_operands,
    check_scoring,
    check_tensor,
    is_aligned,
    is_latent,
    lse_shape,
)
from attn_backend.kernels.debug import check_values, reads_values
from attn_backend.plan import Plan
from attn_backend.spec import (
    MAX_HEAD_SIZE,
    Batch,
    CacheWrite,
    Limits,
    Operands,
    Problem,
    Scoring,
    check_count,
    check_scale,
)


class Keywords(NamedTuple):
    """The keywords of `attention`, each of one type, as an operator's schema needs them."""

    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    block_table: torch.Tensor | None = None
    seqused_q: torch.Tensor | None = None
    seqused_k: torch.Tensor | None = None
    leftpad_k: torch.Tensor | None = None
    request_scales: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    q_descale: torch.Tensor | None = None
    k_descale: torch.Tensor | None = None
    v_descale: torch.Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    softmax_scale: float = 1.0
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    num_splits: int = 0
    batch_invariant: bool = False
    kernel: str | None = None


TENSOR_KEYWORDS = Keywords._fields[: Keywords._fields.index("max_seqlen_q")]


def read_keywords(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    softmax_scale: float | torch.Tensor | None,
    causal: bool,
    window_size: Sequence[int] | torch.Tensor,
    batch_invariant: bool = False,
    **others: Any,
) -> Keywords:
    """Give the keywords that have several forms their one type."""
    packed, paged = (others.get(name) is not None for name in ("cu_seqlens_q", "block_table"))
    _check_ranks(q, k, v, packed=packed, paged=paged)
    scale, request_scales = _split_scale(softmax_scale, q)
    left, right = _window(window_size)
    return Keywords(
        softmax_scale=scale,
        request_scales=request_scales,
        window_left=left,
        window_right=0 if read_flag("causal", causal) else right,
        batch_invariant=read_flag("batch_invariant", batch_invariant),
        **others,
    )


def _check_ranks(q: object, k: object, v: object, *, packed: bool, paged: bool) -> None:
    if paged and not packed:
        raise ValueError("block_table needs cu_seqlens_q, and q as [tokens, heads, dim]")
    layout = "paged" if paged else "packed" if packed else "padded"
    key_rank = 3 if layout == "packed" else 4
    for name, value, rank in (("q", q, 3 if packed else 4), ("k", k, key_rank), ("v", v, key_rank)):
        if (actual := as_tensor(name, value).dim()) != rank:
            raise ValueError(
                f"{name} has {actual} dimensions, but the {layout} layout needs {rank}; "
                "cu_seqlens_q selects the packed layout, and block_table the paged one"
            )


def _window(window_size: Sequence[int] | torch.Tensor) -> tuple[int, int]:
    pair = read_values("window_size", window_size)
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = (read_values("window_size", reach) for reach in pair)
    if torch.compiler.is_compiling() and isinstance(window_size, torch.Tensor):
        return left, right  # Their values are known only to the operator, which checks them.
    for reach in (left, right):
        check_count("each side of window_size", reach, -1)
    return int(left), int(right)


def read_values(name: str, value: Any) -> Any:
    """A tensor as Python's numbers, for which a GPU is waited for. Any other value as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise ValueError(f"{name} is on meta, but its values are needed; keep it on a real device")
    return value.tolist()


def read_flag(name: str, value: object) -> bool:
    """A string, a window or a mask in a flag's place would otherwise count as true."""
    if isinstance(value, Sequence) or (isinstance(value, torch.Tensor) and value.numel() != 1):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return bool(value)


def read_scalar(name: str, value: Any) -> Any:
    """flash-attn takes a tensor of no dimensions for a number."""
    return (
        read_values(name, value) if isinstance(value, torch.Tensor) and not value.dim() else value
    )


def _split_scale(
    scale: float | torch.Tensor | None, q: torch.Tensor
) -> tuple[float, torch.Tensor | None]:
    """The scale as a float times an optional tensor."""
    if scale is None:
        if not q.shape[-1]:
            check_count("head_size (the last dimension of q)", 0, 1, MAX_HEAD_SIZE)
        return q.shape[-1] ** -0.5, None
    if isinstance(scale, torch.Tensor):
        return 1.0, scale
    check_scale(scale)
    return float(scale), None


def new_output(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)


def new_lse(q: torch.Tensor) -> torch.Tensor:
    return q.new_empty(lse_shape(q), dtype=torch.float32)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keywords: Keywords,
    *,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    write: CacheWrite | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Plan and run. In the results that this allocates, rows of no request hold 0 and -inf.

    `write` is stored ahead of the run, once nothing can refuse the call.
    """
    # Only the device knows which rows of a packed q the requests cover, and kernels skip the rest.
    packed = keywords.cu_seqlens_q is not None
    if out is None:
        out = new_output(q, v).zero_() if packed else new_output(q, v)
    lse = None
    if return_lse:
        lse = new_lse(q).fill_(-torch.inf) if packed else new_lse(q)
    call = resolve(Operands(q, k, v, out, lse), keywords)
    plan = Plan(call.problem, call.limits, q.device, kernel=keywords.kernel)
    plan.update(call.batch)
    if write is not None:
        _check_run(call, plan)
        store(write, keywords.kernel)
    plan.run(call.operands.q, k, v, call.scoring, out=out, lse=lse)
    return out, lse


class Call(NamedTuple):
    operands: Operands
    problem: Problem
    limits: Limits
    batch: Batch
    scoring: Scoring


def _check_run(call: Call, plan: Plan) -> None:
    """Raise whatever `plan.run` would."""
    operands, problem, limits, batch, scoring = call
    check_operands(operands, batch, problem, limits, plan.device)
    check_scoring(scoring, batch.requests, problem, plan.device)
    if reads_values(plan.device, plan.family):
        check_values(batch, problem, limits, operands, scoring)


def resolve(operands: Operands, keywords: Keywords) -> Call:
    q, k, v, out, lse = operands
    q, edges = readable(q), keywords.cu_seqlens_q
    requests = len(q) if edges is None else _count_requests(edges, q.device)
    batch = Batch(
        requests=requests,
        cu_seqlens_q=_with_rows("cu_seqlens_q", edges, requests + 1),
        cu_seqlens_k=_with_rows("cu_seqlens_k", keywords.cu_seqlens_k, requests + 1),
        block_table=_with_rows("block_table", keywords.block_table, requests),
        seqused_q=_with_rows("seqused_q", keywords.seqused_q, requests),
        seqused_k=_with_rows("seqused_k", keywords.seqused_k, requests),
        leftpad_k=_with_rows("leftpad_k", keywords.leftpad_k, requests),
        padded_queries=q.shape[1] if edges is None else 0,
        padded_keys=k.shape[1] if edges is None else 0,
    )
    problem = Problem(
        q_heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_size=q.shape[-1],
        value_size=v.shape[-1],
        q_dtype=q.dtype,
        kv_dtype=k.dtype,
        out_dtype=as_tensor("out", out).dtype,
        page_size=None if keywords.block_table is None else k.shape[1],
        window=(keywords.window_left, keywords.window_right),
        softcap=keywords.softcap,
        alibi=keywords.alibi_slopes is not None,
        batch_invariant=keywords.batch_invariant,
        aligned=all(map(is_aligned, (q, k, v, out))),
        latent=is_latent(k, v),
    )
    slopes = _dense_if_given("alibi_slopes", keywords.alibi_slopes)
    scoring = Scoring(
        softmax_scale=keywords.softmax_scale,
        request_scales=_request_scales(keywords.request_scales, q.device, requests),
        sinks=_dense_if_given("sinks", keywords.sinks),
        alibi_slopes=_per_head("alibi_slopes", slopes, requests),
        q_descale=_descale("q_descale", keywords.q_descale, requests),
        k_descale=_descale("k_descale", keywords.k_descale, requests),
        v_descale=_descale("v_descale", keywords.v_descale, requests),
    )
    limits = _limits(q, requests, keywords.max_seqlen_q, keywords.max_seqlen_k, keywords.num_splits)
    return Call(Operands(q, k, v, out, lse), problem, limits, batch, scoring)


def _count_requests(cu_seqlens_q: object, device: torch.device) -> int:
    edges = check_tensor(
        "cu_seqlens_q", cu_seqlens_q, (torch.int32,), device, (AtLeast(1),), any_strides=True
    )
    return len(edges) - 1


def dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, copied if its last dimension is not contiguous."""
    return tensor if as_tensor(name, tensor).stride()[-1:] == (1,) else tensor.contiguous()


def _dense_if_given(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else dense(name, tensor)


def _check_rows(name: str, tensor: torch.Tensor, rows: int) -> None:
    """A plan lets tensors run on past the batch; in a single call that is a mistake."""
    if tensor.shape[:1] != (rows,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; this batch needs {rows} rows")


def _with_rows(name: str, tensor: torch.Tensor | None, rows: int) -> torch.Tensor | None:
    if tensor is not None:
        _check_rows(name, as_tensor(name, tensor), rows)
    return _dense_if_given(name, tensor)


def _per_head(name: str, tensor: torch.Tensor | None, requests: int) -> torch.Tensor | None:
    if tensor is not None and as_tensor(name, tensor).dim() == 2:
        _check_rows(name, tensor, requests)
    return tensor


def _descale(name: str, tensor: torch.Tensor | None, requests: int) -> torch.Tensor | None:
    if tensor is not None and as_tensor(name, tensor).is_floating_point():
        check_scale(tensor, name)
    return _per_head(name, tensor, requests)


def readable(q: torch.Tensor) -> torch.Tensor:
    """`q`, copied if that lets a tuned kernel read it."""
    copy_would_align = q.shape[-1] * q.itemsize % ALIGNMENT == 0
    if q.stride(-1) != 1 or (copy_would_align and not is_aligned(q)):
        return q.clone(memory_format=torch.contiguous_format)
    return q


def _request_scales(
    scales: torch.Tensor | None, device: torch.device, requests: int
) -> torch.Tensor | None:
    if scales is None:
        return None
    check_scale(scales)
    check_tensor("softmax_scale", scales, (torch.float32,), device, (requests,), any_strides=True)
    return scales.contiguous()


def _limits(
    q: torch.Tensor, requests: int, max_seqlen_q: int | None, max_seqlen_k: int | None, splits: int
) -> Limits:
    check_count("num_splits", splits, 0)
    query_len = q.shape[-3]
    if max_seqlen_q is not None:
        check_count("max_seqlen_q", max_seqlen_q, query_len if q.dim() == 4 else 0)
        query_len = min(query_len, int(max_seqlen_q))
    if max_seqlen_k is not None:
        check_count("max_seqlen_k", max_seqlen_k, 0)
    return Limits(
        requests=max(requests, 1),
        tokens=max(q.shape[:-2].numel(), 1),
        query_len=max(query_len, 1),
        key_len=None if max_seqlen_k is None else max(int(max_seqlen_k), 1),
        splits=int(splits),
    )
