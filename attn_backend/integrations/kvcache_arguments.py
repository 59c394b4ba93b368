"""The arguments of `flash_attn_with_kvcache`, and their checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attn_backend.checks import ANY, AtLeast, Shape, check_tensor
from attn_backend.kernels.debug import can_wait
from attn_backend.spec import FLOATS, check_count


class Tensors(NamedTuple):
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k: torch.Tensor | None
    v: torch.Tensor | None
    rotary_cos: torch.Tensor | None
    rotary_sin: torch.Tensor | None


class PerRequest(NamedTuple):
    lengths: int | torch.Tensor | None
    cache_batch_idx: torch.Tensor | None
    block_table: torch.Tensor | None
    leftpad: torch.Tensor | None
    alibi_slopes: torch.Tensor | None


class Options(NamedTuple):
    softmax_scale: float | None
    causal: bool
    softcap: float
    interleaved: bool
    num_splits: int
    return_lse: bool
    window_size: Sequence[int]


def check_arguments(
    tensors: Tensors,
    lengths: int | torch.Tensor | None,
    cache_batch_idx: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> None:
    q, k_cache, v_cache, k, v, cos, sin = tensors
    check_tensor("q", q, FLOATS, q.device, (ANY,) * 4, any_strides=True)
    check_tensor("k_cache", k_cache, (q.dtype,), q.device, (ANY,) * 4)
    check_tensor("v_cache", v_cache, (q.dtype,), q.device, (*k_cache.shape[:3], ANY))
    added = _count_new_tokens(q, k_cache, v_cache, k, v)
    _check_rotary(q, k, cos, sin)
    _check_pages(q, k_cache, cache_batch_idx, block_table)
    _check_lengths(lengths, q, room_of(k_cache, block_table), added)


def room_of(k_cache: torch.Tensor, table: torch.Tensor | None) -> int:
    """A request's slots."""
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


def _count_new_tokens(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
) -> int | None:
    """For each request; None without k and v."""
    if (k is None) != (v is None):
        raise ValueError("k goes with v; give both or neither")
    if k is None:
        return None
    k_shape: Shape = (len(q), ANY, *k_cache.shape[2:])
    rows = check_tensor("k", k, (q.dtype,), q.device, k_shape, any_strides=True).shape[:2]
    check_tensor("v", v, (q.dtype,), q.device, (*rows, *v_cache.shape[2:]), any_strides=True)
    return rows[1]


def _check_pages(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    cache_batch_idx: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> None:
    int32, batch = (torch.int32,), len(q)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx has no meaning with block_table; leave it out")
        check_tensor("block_table", block_table, int32, q.device, (batch, ANY))
    elif cache_batch_idx is not None:
        check_tensor("cache_batch_idx", cache_batch_idx, int32, q.device, (batch,))
    elif len(k_cache) != batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows for {batch} requests; give cache_batch_idx"
        )


def _check_lengths(
    lengths: int | torch.Tensor | None, q: torch.Tensor, room: int, added: int | None
) -> None:
    if isinstance(lengths, torch.Tensor):
        check_tensor(
            "cache_seqlens", lengths, (torch.int32,), q.device, (len(q),), any_strides=True
        )
        return
    if lengths is None:
        lengths = room
    check_count("cache_seqlens", lengths, 0)
    if added is None:
        check_count("cache_seqlens", lengths, 0, room)
    elif lengths + added > room:
        raise no_room(room)


def no_room(room: int) -> ValueError:
    return ValueError(f"cache_seqlens must leave room for k in a request's {room} slots")


def _check_rotary(
    q: torch.Tensor, k: torch.Tensor | None, cos: torch.Tensor | None, sin: torch.Tensor | None
) -> None:
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos goes with rotary_sin; give both or neither")
    if cos is None:
        return
    if k is None:
        raise ValueError("rotary_cos applies to new tokens, so it needs k and v")
    check_tensor("rotary_cos", cos, FLOATS, q.device, (ANY, AtLeast(1)), any_strides=True)
    check_tensor("rotary_sin", sin, FLOATS, q.device, tuple(cos.shape), any_strides=True)
    if (columns := 2 * cos.shape[1]) > (head_size := min(q.shape[-1], k.shape[-1])):
        raise ValueError(f"rotary_cos turns {columns} columns, but a head has {head_size}")


def check_rotary_rows(cos: torch.Tensor, lengths: torch.Tensor, turned: int, most: int) -> None:
    """`turned` positions follow each length, which is at most `most`.

    Only a table that could be too short makes a GPU wait; reading past it would end the process.
    """
    if most + turned <= len(cos) or not len(lengths) or not can_wait(lengths.device):
        return
    if (needed := int(lengths.max()) + turned) > len(cos):
        raise ValueError(
            f"rotary_cos has {len(cos)} rows, but the new tokens need {needed}; "
            "give rotary_cos and rotary_sin a row for every position of the cache"
        )
