"""Turn one call's keywords into the records of `spec`, and run it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from attn_backend import kept_plans, replays
from attn_backend.cache_write import store
from attn_backend.checks import (
    ALIGNMENT,
    AtLeast,
    as_tensor,
    check_tensor,
    is_aligned,
    is_aligned_cache,
    is_latent,
)
from attn_backend.kept_plans import Call
from attn_backend.kernels.debug import check_values, reads_values
from attn_backend.keywords import TENSOR_KEYWORDS, Keywords, new_lse, new_output
from attn_backend.kv import KV_FORMATS, head_sizes
from attn_backend.memo import Memo, signature
from attn_backend.overlap import overlap
from attn_backend.plan import Plan
from attn_backend.spec import (
    FLOATS,
    Batch,
    CacheWrite,
    Limits,
    Operands,
    Problem,
    Scoring,
    check_count,
    check_scale,
)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keywords: Keywords,
    *,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Plan and run. In the results that this allocates, rows of no request hold 0 and -inf."""
    # Only the device knows which rows of a packed q the requests cover, and kernels skip the rest.
    packed = keywords.cu_seqlens_q is not None
    lse = None
    if return_lse:
        lse = new_lse(q).fill_(-torch.inf) if packed else new_lse(q)
    if out is not None:
        keywords = _apart_from(as_tensor("out", out), keywords)
        if out.dtype not in FLOATS:  # FP8 needs a descale, which only a plan's `Scoring` has.
            raise TypeError(f"out is {out.dtype}; use float16, bfloat16 or float32")
        kept_plans.run(resolve(Operands(q, k, v, out, lse), keywords), keywords.kernel, False, None)
        return out, lse

    out = new_output(q, v, keywords.kv_format)
    operands = Operands(q, k, v, out.zero_() if packed else out, lse)
    tensors, options = keywords.split()
    replays.run(
        fill, operands, keywords, tensors=(q, k, v, *tensors), results=(out, lse), options=options
    )
    return out, lse


def fill(operands: Operands, keywords: Keywords, write: CacheWrite | None = None) -> None:
    """Attend into results that were allocated for this call.

    `write` is stored ahead of the run, once nothing can refuse the call.
    """
    call = resolve(operands, keywords)
    before_run = None if write is None else partial(_store, write, call, keywords.kernel)
    kept_plans.run(call, keywords.kernel, True, before_run)


def _apart_from(out: torch.Tensor, keywords: Keywords) -> Keywords:
    """With copies of the lengths and factors that lie in `out`. The plan sees to q, k and v."""
    copies: dict[str, Any] = {}
    for name in TENSOR_KEYWORDS:
        if (x := getattr(keywords, name)) is not None and overlap(as_tensor(name, x), out):
            copies[name] = x.clone()
    return keywords._replace(**copies)


def _store(write: CacheWrite, call: Call, kernel: str | None, plan: Plan) -> None:
    """Unless the run would refuse a value."""
    if reads_values(plan.device, plan.family):
        check_values(call.batch, call.problem, call.limits, call.operands, call.scoring)
    store(write, kernel)


@dataclass(frozen=True, eq=False)
class _Resolved:
    """What follows from a call's signature. It holds none of the call's tensors."""

    problem: Problem
    limits: Limits
    batch: Batch
    lengths: tuple[str, ...]
    """The batch's tensors, which are left out of it."""
    scoring: Scoring | None
    """If it has no tensors, whose values may need checks."""

    def call(self, operands: Operands, keywords: Keywords) -> Call:
        batch = self.batch
        if self.lengths:
            batch = Batch(**vars(batch) | {name: getattr(keywords, name) for name in self.lengths})
        scoring = self.scoring or _scoring(keywords, batch.requests, operands.q.device)
        return Call(operands, self.problem, self.limits, batch, scoring, self, bool(self.lengths))


_resolved: Memo[_Resolved] = Memo()


def resolve(operands: Operands, keywords: Keywords) -> Call:
    q, k, v, out, _ = operands
    tensors, scalars = keywords.split()
    try:
        at = k.data_ptr()
        key = (
            signature((q, k, v, out, *tensors)),
            scalars, *map(type, scalars),
            (q.data_ptr() | at | out.data_ptr()) % ALIGNMENT, v.data_ptr() % ALIGNMENT,
            v.data_ptr() - at if keywords.kv_format else v.data_ptr() == at,
        )  # fmt: skip
        known = _resolved.get(key)
    except (RuntimeError, TypeError):  # `_resolve` names the argument at fault.
        return _resolve(operands, keywords)
    if known is None:
        call = _resolve(operands, keywords)
        lengths = _tensors_of(call.batch)
        copied = any(x is not getattr(keywords, name) for name, x in lengths.items())
        if copied or call.operands.q is not q:
            return call  # It took copies, as the next will.
        absent: dict[str, Any] = dict.fromkeys(lengths)
        batch = replace(call.batch, **absent)
        scoring = None if _tensors_of(call.scoring) else call.scoring
        known = _resolved.keep(
            key, _Resolved(call.problem, call.limits, batch, (*lengths,), scoring)
        )
    return known.call(operands, keywords)


def _tensors_of(record: Batch | Scoring) -> dict[str, torch.Tensor]:
    return {name: x for name, x in vars(record).items() if isinstance(x, torch.Tensor)}


def _resolve(operands: Operands, keywords: Keywords) -> Call:
    q, k, v, out, lse = operands
    q, indexed = readable(q), keywords.indices is not None
    batch = _batch(q, k, keywords)
    problem = Problem(
        q_heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_size=q.shape[-1],
        value_size=head_sizes(k, v, keywords.kv_format)[1],
        q_dtype=q.dtype,
        kv_dtype=k.dtype,
        out_dtype=as_tensor("out", out).dtype,
        page_size=k.shape[1] if indexed or keywords.block_table is not None else None,
        window=(keywords.window_left, keywords.window_right),
        softcap=keywords.softcap,
        alibi=keywords.alibi_slopes is not None,
        batch_invariant=keywords.batch_invariant,
        aligned=is_aligned(q) and is_aligned(out) and is_aligned_cache(k, v, keywords.kv_format),
        latent=keywords.kv_format not in KV_FORMATS and is_latent(k, v),
        indexed=indexed,
        share_prefixes=keywords.share_prefixes,
        kv_format=keywords.kv_format,
    )
    scoring = _scoring(keywords, batch.requests, q.device)
    limits = _limits(
        q, batch.requests, keywords.max_seqlen_q, keywords.max_seqlen_k, keywords.num_splits
    )
    if indexed:
        limits = replace(limits, query_len=1)
    return Call(Operands(q, k, v, out, lse), problem, limits, batch, scoring)


def _batch(q: torch.Tensor, k: torch.Tensor, keywords: Keywords) -> Batch:
    edges, indexed = keywords.cu_seqlens_q, keywords.indices is not None
    requests = q.shape[0] if edges is None or indexed else _count_requests(edges, q.device)
    padded = edges is None and not indexed
    return Batch(
        requests=requests,
        cu_seqlens_q=_with_rows("cu_seqlens_q", edges, requests + 1),
        cu_seqlens_k=_with_rows("cu_seqlens_k", keywords.cu_seqlens_k, requests + 1),
        block_table=_with_rows("block_table", keywords.block_table, requests),
        seqused_q=_with_rows("seqused_q", keywords.seqused_q, requests),
        seqused_k=_with_rows("seqused_k", keywords.seqused_k, requests),
        leftpad_k=_with_rows("leftpad_k", keywords.leftpad_k, requests),
        padded_queries=q.shape[1] if padded else 0,
        padded_keys=k.shape[1] if padded else 0,
        indices=_with_rows("indices", keywords.indices, requests),
    )


def _scoring(keywords: Keywords, requests: int, device: torch.device) -> Scoring:
    slopes = _dense_if_given("alibi_slopes", keywords.alibi_slopes)
    return Scoring(
        softmax_scale=keywords.softmax_scale,
        request_scales=_request_scales(keywords.request_scales, device, requests),
        sinks=_dense_if_given("sinks", keywords.sinks),
        alibi_slopes=_per_head("alibi_slopes", slopes, requests),
        q_descale=_descale("q_descale", keywords.q_descale, requests),
        k_descale=_descale("k_descale", keywords.k_descale, requests),
        v_descale=_descale("v_descale", keywords.v_descale, requests),
    )


def _count_requests(cu_seqlens_q: object, device: torch.device) -> int:
    edges = check_tensor(
        "cu_seqlens_q", cu_seqlens_q, (torch.int32,), device, (AtLeast(1),), any_strides=True
    )
    return edges.shape[0] - 1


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
    if tensor is None:
        return None
    _check_rows(name, as_tensor(name, tensor), rows)
    return dense(name, tensor)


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
