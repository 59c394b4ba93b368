"""The front door: keywords come in, and the records of `spec` go on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from attn_backend.checks import (
    ALIGNMENT,
    ANY,
    AtLeast,
    as_tensor,
    check_cache_write,
    check_tensor,
    is_aligned,
    lse_shape,
)
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import select
from attn_backend.plan import Plan
from attn_backend.spec import (
    FLOATS,
    FP8,
    Batch,
    CacheWrite,
    Limits,
    Problem,
    Scoring,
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
    that share a batch should share a `Plan`. docs/api.md describes every argument.
    """
    _check_ranks(q, k, v, packed=cu_seqlens_q is not None, paged=block_table is not None)
    _refuse_gradients(q=q, k=k, v=v, sinks=sinks, softmax_scale=softmax_scale)
    requests = len(q) if cu_seqlens_q is None else _count_requests(cu_seqlens_q, q.device)
    batch = Batch(
        requests=requests,
        cu_seqlens_q=_with_rows("cu_seqlens_q", cu_seqlens_q, requests + 1),
        cu_seqlens_k=_with_rows("cu_seqlens_k", cu_seqlens_k, requests + 1),
        block_table=_with_rows("block_table", block_table, requests),
        seqused_q=_with_rows("seqused_q", seqused_q, requests),
        seqused_k=_with_rows("seqused_k", seqused_k, requests),
        leftpad_k=_with_rows("leftpad_k", leftpad_k, requests),
        padded_queries=q.shape[1] if cu_seqlens_q is None else 0,
        padded_keys=k.shape[1] if cu_seqlens_q is None else 0,
    )

    q = _readable(q)
    if out is None:
        dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    problem = Problem(
        q_heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_size=q.shape[-1],
        value_size=v.shape[-1],
        q_dtype=q.dtype,
        kv_dtype=k.dtype,
        out_dtype=as_tensor("out", out).dtype,
        page_size=None if block_table is None else k.shape[1],
        window=_window(window_size, causal),
        softcap=softcap,
        alibi=alibi_slopes is not None,
        batch_invariant=batch_invariant,
        aligned=all(map(is_aligned, (q, k, v, out))),
    )
    scale, request_scales = _split_scale(softmax_scale, q, requests)
    scoring = Scoring(
        softmax_scale=scale,
        request_scales=request_scales,
        sinks=_dense("sinks", sinks),
        alibi_slopes=_per_head("alibi_slopes", _dense("alibi_slopes", alibi_slopes), requests),
        q_descale=_per_head("q_descale", q_descale, requests),
        k_descale=_per_head("k_descale", k_descale, requests),
        v_descale=_per_head("v_descale", v_descale, requests),
    )
    limits = _limits(q, requests, max_seqlen_q, max_seqlen_k, num_splits)
    lse = q.new_empty(lse_shape(q), dtype=torch.float32) if return_lse else None

    plan = Plan(problem, limits, q.device, kernel=kernel)
    plan.update(batch)
    plan.run(q, k, v, scoring, out=out, lse=lse)
    return (out, lse) if return_lse else out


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

    stacked = torch.stack(list(lses))
    merged = torch.zeros(first.shape, dtype=torch.float32, device=device)
    for out, weight, lse in zip(outs, stacked.softmax(0), lses, strict=True):
        merged += torch.where(lse.isneginf().mT[..., None], 0, weight.mT[..., None] * out)
    return merged.to(first.dtype), stacked.logsumexp(0)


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


def _refuse_gradients(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and attention has no backward pass; "
                "detach it or call under torch.no_grad()"
            )


def _count_requests(cu_seqlens_q: object, device: torch.device) -> int:
    edges = check_tensor(
        "cu_seqlens_q", cu_seqlens_q, (torch.int32,), device, (AtLeast(1),), any_strides=True
    )
    return len(edges) - 1


def _dense(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """`tensor`, copied if its last dimension is not contiguous."""
    if tensor is None or as_tensor(name, tensor).stride()[-1:] == (1,):
        return tensor
    return tensor.contiguous()


def _check_rows(name: str, tensor: torch.Tensor, rows: int) -> None:
    """A plan lets tensors run on past the batch; in a single call that is a mistake."""
    if tensor.shape[:1] != (rows,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; this batch needs {rows} rows")


def _with_rows(name: str, tensor: torch.Tensor | None, rows: int) -> torch.Tensor | None:
    if tensor is not None:
        _check_rows(name, as_tensor(name, tensor), rows)
    return _dense(name, tensor)


def _per_head(name: str, tensor: torch.Tensor | None, requests: int) -> torch.Tensor | None:
    if tensor is not None and as_tensor(name, tensor).dim() == 2:
        _check_rows(name, tensor, requests)
    return tensor


def _readable(q: torch.Tensor) -> torch.Tensor:
    """`q`, copied if that lets a tuned kernel read it."""
    copy_would_align = q.shape[-1] * q.itemsize % ALIGNMENT == 0
    if q.stride(-1) != 1 or (copy_would_align and not is_aligned(q)):
        return q.clone(memory_format=torch.contiguous_format)
    return q


def _window(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    for reach in window_size:
        check_count("each side of window_size", reach, -1)
    return int(window_size[0]), 0 if causal else int(window_size[1])


def _split_scale(
    scale: float | torch.Tensor | None, q: torch.Tensor, requests: int
) -> tuple[float, torch.Tensor | None]:
    """The scale as a float times an optional tensor."""
    if scale is None:
        return q.shape[-1] ** -0.5, None
    check_scale(scale)
    if not isinstance(scale, torch.Tensor):
        return float(scale), None
    check_tensor("softmax_scale", scale, (torch.float32,), q.device, (requests,), any_strides=True)
    return 1.0, scale.contiguous()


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
