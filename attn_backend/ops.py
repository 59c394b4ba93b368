"""The front door: keywords come in, and the records of `spec` go on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from attn_backend.autograd import check_differentiable, differentiably, needs_gradient
from attn_backend.cache_write import store, store_operator
from attn_backend.call import attend
from attn_backend.checks import ANY, as_tensor, check_tensor, lse_shape
from attn_backend.kernels.merge_states import merge
from attn_backend.keywords import Keywords, read_keywords
from attn_backend.kv import DS_MLA, KV_FORMATS, LATENT_COLUMNS, formats_of
from attn_backend.modes import (
    autocast_dtype,
    cast,
    cast_for_cache,
    is_traced,
    may_refuse,
    refuse_transforms,
)
from attn_backend.spec import (
    FLOATS,
    FP8S,
    MAX_HEAD_SIZE,
    MAX_VALUE_SIZE,
    CacheWrite,
    check_compact_sizes,
    check_count,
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
    indices: torch.Tensor | None = None,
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
    kv_format: str | None = None,
    num_splits: int = 0,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
    deterministic: bool = True,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention. Returns `out`, or `(out, lse)` with `return_lse`.

    | Layout  | q                               | k, v                                         |
    | padded  | [B, S, Hq, D]                   | [B, T, Hkv, D or Dv]                         |
    | packed  | [tokens, Hq, D], `cu_seqlens_q` | [tokens, Hkv, D or Dv], `cu_seqlens_k`       |
    | paged   | as packed                       | [pages, page, Hkv, D or Dv], `block_table`   |
    | indexed | [tokens, Hq, D]                 | as paged, with `indices`: each query's slots |

    Masks align a request's last query with its last key. This plans and runs in one call; layers
    that share a batch should share a `Plan`. Padded and packed calls are differentiable in q, k, v
    and `sinks`. docs/api.md describes every argument.
    """
    keywords = read_keywords(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        leftpad_k=leftpad_k,
        indices=indices,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
        batch_invariant=batch_invariant,
        share_prefixes=share_prefixes,
        deterministic=deterministic,
        kernel=kernel,
        kv_format=kv_format,
    )
    check_differentiable(q, k, v, keywords)
    out, lse = evaluate(q, k, v, keywords, out=out, return_lse=return_lse)
    return (out, lse) if return_lse else out


def evaluate(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keywords: Keywords,
    *,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`dispatch`, under PyTorch's modes."""
    if may_refuse():
        refuse_transforms("attention", q=q, k=k, v=v, out=out, **keywords._asdict())
    if not torch._C._is_any_autocast_enabled():
        return dispatch(q, k, v, keywords, out=out, return_lse=return_lse)
    dtype = None if q.dtype in FP8S else autocast_dtype(q)
    if keywords.block_table is None and keywords.indices is None:
        q, k, v = cast(dtype, q, k, v)
    else:
        (q,) = cast_for_cache(k, q)

    result, lse = dispatch(q, k, v, keywords, out=out, return_lse=return_lse)
    return (result if dtype is None or out is not None else result.to(dtype)), lse


def dispatch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keywords: Keywords,
    *,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attend directly, or as an operator if autograd or a tracer records the call."""
    if not needs_gradient(q, k, v, keywords) and not is_traced(q, k, v):
        return attend(q, k, v, keywords, out=out, return_lse=return_lse)
    if out is not None:
        raise ValueError("out works neither with gradients nor under torch.compile; leave it out")
    return differentiably(q, k, v, keywords)


def merge_states(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combine attention over disjoint sets of keys into attention over their union.

    The parts are all padded or all packed, and sinks belong in exactly one of them. Where a part's
    LSE is -inf its output is not used, and may hold anything.
    """
    _check_parts("outs", outs, stacked_rank=5)
    _check_parts("lses", lses, stacked_rank=4)
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs and lses need the same number of parts, at least 1, not {len(outs)} and "
            f"{len(lses)}"
        )
    if len({as_tensor(f"outs[{i}]", out).dtype for i, out in enumerate(outs)}) > 1:
        outs = cast(autocast_dtype(outs[0]), *outs)
    device = outs[0].device
    first = check_tensor(
        "outs[0]", outs[0], FLOATS, device, (ANY,) * 3, (ANY,) * 4, any_strides=True
    )
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{i}]", out, (first.dtype,), device, first.shape, any_strides=True)
        check_tensor(
            f"lses[{i}]", lse, (torch.float32,), device, lse_shape(first), any_strides=True
        )
    return merge(outs, lses)


def _check_parts(name: str, parts: object, stacked_rank: int) -> None:
    """Only a stack of padded parts has a rank that no single part has."""
    is_stack = isinstance(parts, torch.Tensor) and parts.dim() == stacked_rank
    if not is_stack and not isinstance(parts, Sequence):
        raise TypeError(
            f"{name} must be a list or tuple with one tensor for each part, not a "
            f"{type(parts).__name__}; for parts stacked in one tensor, pass its unbind()"
        )


def new_cache(
    kv_format: str,
    *,
    pages: int,
    page_size: int,
    kv_heads: int,
    head_size: int,
    value_size: int | None = None,
    device: torch.device | str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """k and v of an empty compact cache, as uint8 `[pages, page_size, kv_heads, a row's bytes]`.

    They are views of one tensor, `[pages, kv_heads, page_size, a key's and a value's bytes]`. In
    `fp8_ds_mla` they are the same.
    """
    if not isinstance(kv_format, str):
        raise TypeError(f"kv_format must be one of {', '.join(KV_FORMATS)}, not {kv_format!r}")
    keys, values = formats_of(torch.uint8, kv_format)
    if value_size is None:
        value_size = LATENT_COLUMNS if kv_format == DS_MLA else head_size
    check_count("pages", pages, 0)
    check_count("page_size", page_size, 1)
    check_count("kv_heads", kv_heads, 1)
    check_count("head_size", head_size, 1, MAX_HEAD_SIZE)
    check_count("value_size", value_size, 1, MAX_VALUE_SIZE)
    check_compact_sizes(kv_format, head_size, value_size)
    widths = [keys.row_bytes(head_size), values.row_bytes(value_size)]
    cache = torch.zeros(pages, kv_heads, page_size, sum(widths), dtype=torch.uint8, device=device)
    k, v = cache.transpose(1, 2).split(widths, dim=-1)
    return k, k if kv_format == DS_MLA else v


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    kv_format: str | None = None,
    kernel: str | None = None,
) -> None:
    """Store token `i` in slot `slots[i]` (page * page size + offset), unless that is negative.

    An FP8 cache stores `key / k_descale` and `value / v_descale`, rounded to nearest even and
    saturated at its largest value. A compact cache, named by `kv_format`, scales each row itself.
    """
    key_dtype, value_dtype = as_tensor("key", key).dtype, as_tensor("value", value).dtype
    # Tokens of one dtype are quantised as they are: a cast would only round them twice.
    if as_tensor("key_cache", key_cache).dtype in FLOATS or key_dtype != value_dtype:
        key, value = cast_for_cache(key_cache, key, value)
    write = CacheWrite(key, value, key_cache, value_cache, slots, k_descale, v_descale, kv_format)
    refuse_transforms("write_cache", **write._asdict())
    if is_traced(*write):
        with torch.no_grad():
            store_operator(*write[:-1], kernel, kv_format)
    else:
        store(write, kernel)
