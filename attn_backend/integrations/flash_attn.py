"""FlashAttention-2's three functions on this package's kernels: change the import, and no more.

Names, order and defaults are flash-attn's. docs/api.md lists where behaviour differs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from attn_backend.checks import ANY, AtLeast, as_tensor, check_tensor
from attn_backend.ops import attention, write_cache
from attn_backend.spec import FLOATS, check_count

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, seq, heads, dim]. Either value of `deterministic` is deterministic."""
    return _attend(
        q,
        k,
        v,
        dropout_p,
        return_attn_probs,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over packed [tokens, heads, dim], or over paged k and v with `block_table`."""
    keys = {"cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        lengths = as_tensor("cu_seqlens_k", cu_seqlens_k).diff()
        keys = {"block_table": block_table, "seqused_k": lengths}
    return _attend(
        q,
        k,
        v,
        dropout_p,
        return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=_as_int(max_seqlen_q),
        max_seqlen_k=_as_int(max_seqlen_k),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        **keys,
    )


@torch.no_grad()
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the cache at `cache_seqlens`, then attend. It gives no gradients."""
    device = as_tensor("q", q).device
    batch, queries = check_tensor("q", q, FLOATS, device, (ANY,) * 4, any_strides=True).shape[:2]
    page_size = check_tensor("k_cache", k_cache, (q.dtype,), device, (ANY,) * 4).shape[1]
    table = _page_table(q, k_cache, cache_batch_idx, block_table)
    room = table.shape[1] * page_size
    lengths = _cache_lengths(room if cache_seqlens is None else cache_seqlens, q)

    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin; give both or neither")
    if k is not None and v is not None:
        check_tensor("k", k, (q.dtype,), device, (batch, ANY, ANY, ANY), any_strides=True)
        check_tensor("v", v, (q.dtype,), device, (*k.shape[:3], ANY), any_strides=True)
        positions = lengths[:, None] + torch.arange(k.shape[1], device=device)
        # On a GPU the lengths pass unread, since reading them would wait for it.
        overflows = positions.is_cpu and bool(((positions < 0) | (positions >= room)).any())
        if cache_seqlens is None or overflows:
            raise ValueError(f"cache_seqlens must leave room for k in a request's {room} slots")
        if rotary_cos is not None and rotary_sin is not None:
            ordered = causal or tuple(window_size) != (-1, -1)
            q_positions = lengths[:, None] + torch.arange(queries, device=device) * ordered
            q = _rotate(q, q_positions, rotary_cos, rotary_sin, rotary_interleaved)
            k = _rotate(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
        slots = table.gather(1, positions // page_size).long() * page_size + positions % page_size
        k, v = _dense(k.flatten(0, 1)), _dense(v.flatten(0, 1))
        write_cache(k, v, k_cache, v_cache, slots.flatten())
        lengths = lengths + positions.shape[1]
    elif rotary_cos is not None:
        raise ValueError("rotary_cos applies to new tokens, so it needs k and v")

    layout: dict[str, Any] = {}
    if block_table is not None or cache_batch_idx is not None:
        edges = torch.arange(batch + 1, dtype=torch.int32, device=device) * queries
        q, layout = q.flatten(0, 1), {"cu_seqlens_q": edges, "block_table": table}
    out, lse = attention(
        q,
        k_cache,
        v_cache,
        seqused_k=lengths,
        leftpad_k=cache_leftpad,
        max_seqlen_q=queries,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        num_splits=num_splits,
        return_lse=True,
        **layout,
    )
    if layout:
        out = out.unflatten(0, (batch, queries))
        lse = lse.unflatten(1, (batch, queries)).transpose(0, 1)
    return (out, lse.contiguous()) if return_softmax_lse else out


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    return_attn_probs: bool,
    **keywords: Any,
) -> Any:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but there is no dropout; pass 0.0")
    k, v = _dense(as_tensor("k", k)), _dense(as_tensor("v", v))
    result = attention(q, k, v, return_lse=return_attn_probs, **keywords)
    # flash-attn fills the third result only under dropout.
    return (*result, q.new_empty(0)) if return_attn_probs else result


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride()[-1:] == (1,) else tensor.contiguous()


def _as_int(bound: int | torch.Tensor) -> int:
    """Callers often pass `lengths.max()`, which flash-attn accepts."""
    return int(bound) if isinstance(bound, torch.Tensor) else bound


def _page_table(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    cache_batch_idx: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> torch.Tensor:
    """[batch, pages]. A cache that is not paged has one page for each request."""
    int32, batch = (torch.int32,), len(q)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx has no meaning with block_table; leave it out")
        return check_tensor("block_table", block_table, int32, q.device, (batch, ANY))
    if cache_batch_idx is not None:
        return check_tensor("cache_batch_idx", cache_batch_idx, int32, q.device, (batch,))[:, None]
    if len(k_cache) != batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows for {batch} requests; give cache_batch_idx"
        )
    return torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]


def _cache_lengths(lengths: int | torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    if isinstance(lengths, torch.Tensor):
        shape = (len(q),)
        return check_tensor(
            "cache_seqlens", lengths, (torch.int32,), q.device, shape, any_strides=True
        )
    check_count("cache_seqlens", lengths, 0)
    return q.new_full((len(q),), lengths, dtype=torch.int32)


def _rotate(
    x: torch.Tensor,
    positions: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """The rotary embedding of x [batch, seq, heads, dim], on the columns that the tables cover."""
    check_tensor("rotary_cos", cos, FLOATS, x.device, (ANY, AtLeast(1)), any_strides=True)
    check_tensor("rotary_sin", sin, FLOATS, x.device, tuple(cos.shape), any_strides=True)
    pairs = cos.shape[1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"rotary_cos turns {2 * pairs} columns, but a head has {x.shape[-1]}")
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned
