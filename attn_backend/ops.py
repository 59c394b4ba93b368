"""The front door: keywords come in, and the records of `spec` go on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from attn_backend.autograd import needs_gradient, through_operator
from attn_backend.checks import (
    ANY,
    as_tensor,
    check_cache_write,
    check_tensor,
    is_aligned,
    lse_shape,
)
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import families_on, select
from attn_backend.keywords import Keywords, attend, new_lse, new_output
from attn_backend.spec import (
    FLOATS,
    MAX_VALUE_SIZE,
    CacheWrite,
    Operands,
    Problem,
    check_count,
    check_scale,
)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | torch.Tensor | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    sinks: torch.Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    num_splits: int = 0,
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention. Returns `out`, or `(out, lse)` with `return_lse`.

    | Layout | q                                | k, v                                         |
    | padded | [B, S, Hq, D]                    | [B, T, Hkv, D or Dv]                         |
    | packed | [tokens, Hq, D], `cu_seqlens_q`  | [tokens, Hkv, D or Dv], `cu_seqlens_k`       |
    | paged  | as packed                        | [pages, page, Hkv, D or Dv], `block_table`   |

    Masks align a request's last query with its last key. This plans and runs in one call; layers
    that share a batch should share a `Plan`. Padded and packed calls are differentiable in q, k, v
    and `sinks`. docs/api.md describes every argument.
    """
    _check_ranks(q, k, v, packed=cu_seqlens_q is not None, paged=block_table is not None)
    scale, request_scales = _split_scale(softmax_scale, q)
    window_left, window_right = _window(window_size, causal)
    keywords = Keywords(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        leftpad_k=leftpad_k,
        request_scales=request_scales,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=scale,
        window_left=window_left,
        window_right=window_right,
        softcap=softcap,
        num_splits=num_splits,
        batch_invariant=batch_invariant,
        kernel=kernel,
    )
    if needs_gradient(q, k, v, keywords) or torch.compiler.is_compiling():
        if out is not None:
            raise ValueError(
                "out works neither with gradients nor under torch.compile; leave it out"
            )
        out, lse = through_operator(q, k, v, keywords)
        return (out, lse) if return_lse else out

    if out is None:
        out = new_output(q, v)
    wanted_lse = new_lse(q) if return_lse else None
    attend(Operands(q, k, v, out, wanted_lse), keywords)
    return (out, wanted_lse) if return_lse else out


def merge_states(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combine attention over disjoint sets of keys into attention over their union.

    The parts are all padded or all packed, and sinks belong in exactly one of them. Where a part's
    LSE is -inf its output is not used, and may hold anything.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs and lses need the same number of parts, at least 1, not {len(outs)} and "
            f"{len(lses)}"
        )
    device = as_tensor("outs[0]", outs[0]).device
    first = check_tensor(
        "outs[0]", outs[0], FLOATS, device, (ANY,) * 3, (ANY,) * 4, any_strides=True
    )
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{i}]", out, (first.dtype,), device, first.shape, any_strides=True)
        check_tensor(
            f"lses[{i}]", lse, (torch.float32,), device, lse_shape(first), any_strides=True
        )

    if len(outs) == 2 and _can_fuse_merge(outs, lses):
        from attn_backend.kernels.triton.merge_states import merge_pair

        merged = first.new_empty(first.shape), lses[0].new_empty(lses[0].shape)
        merge_pair((outs[0], lses[0]), (outs[1], lses[1]), merged)
        return merged
    return _merge_in_pytorch(outs, lses)


def merge_into(
    out: torch.Tensor, lse: torch.Tensor, part: torch.Tensor, part_lse: torch.Tensor
) -> None:
    """`merge_states` of two parts, written over the first. Its callers vouch for the shapes."""
    if _can_fuse_merge((out, part), (lse, part_lse)):
        from attn_backend.kernels.triton.merge_states import merge_pair

        merge_pair((out, lse), (part, part_lse), (out, lse))
    else:
        out[:], lse[:] = _merge_in_pytorch((out, part), (lse, part_lse))


def compile_merge(value_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Ready `merge_into` for such outputs, by merging no rows."""
    no_rows = torch.empty(0, 1, value_size, dtype=dtype, device=device)
    merge_into(no_rows, new_lse(no_rows), no_rows, new_lse(no_rows))


def _can_fuse_merge(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> bool:
    """Neither autograd nor `torch.compile` can see into the kernel."""
    return (
        not torch.compiler.is_compiling()
        and _runs_triton(outs[0].device)
        and 0 < outs[0].shape[-1] <= MAX_VALUE_SIZE
        and all(out.stride(-1) == 1 for out in outs)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (*outs, *lses)))
    )


@cache
def _runs_triton(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and "triton" in families_on(describe(device))
        and find_spec("triton") is not None
    )


def _merge_in_pytorch(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    stacked = torch.stack(list(lses))
    unused = stacked.isneginf()
    keyless = unused.all(0)
    stacked = stacked.masked_fill(keyless, 0)  # Or such a row's weights and gradients are NaN.
    merged = outs[0].new_zeros(outs[0].shape, dtype=torch.float32)
    for out, weight, absent in zip(outs, stacked.softmax(0), unused, strict=True):
        merged += weight.mT[..., None] * out.masked_fill(absent.mT[..., None], 0)
    return merged.to(outs[0].dtype), stacked.logsumexp(0).masked_fill(keyless, -torch.inf)


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    kernel: str | None = None,
) -> None:
    """Store token `i` in slot `slots[i]` (page * page size + offset), unless that is negative.

    An FP8 cache stores `key / k_descale` and `value / v_descale`, rounded to nearest even and
    saturated at 448.
    """
    write = CacheWrite(key, value, key_cache, value_cache, slots, k_descale, v_descale)
    check_cache_write(write)
    _, page_size, heads, head_size = key_cache.shape
    problem = Problem(
        q_heads=heads,
        kv_heads=heads,
        head_size=head_size,
        value_size=value_cache.shape[-1],
        q_dtype=key.dtype,
        kv_dtype=key_cache.dtype,
        out_dtype=key.dtype,
        page_size=page_size,
        aligned=all(map(is_aligned, (key, value, key_cache, value_cache))),
    )
    select(describe(key.device), problem, kernel).write_cache(write)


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


def _window(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    for reach in window_size:
        check_count("each side of window_size", reach, -1)
    return int(window_size[0]), 0 if causal else int(window_size[1])


def _split_scale(
    scale: float | torch.Tensor | None, q: torch.Tensor
) -> tuple[float, torch.Tensor | None]:
    """The scale as a float times an optional tensor."""
    if scale is None:
        return q.shape[-1] ** -0.5, None
    if isinstance(scale, torch.Tensor):
        return 1.0, scale
    check_scale(scale)
    return float(scale), None
