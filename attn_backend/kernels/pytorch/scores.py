"""A group's operands and logits, in float32, for the forward and the backward pass.

Working tensors are [tiles, KV heads, query heads per KV head, rows, keys or columns].
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from attn_backend.kernels.pytorch.kv import Index, finder_for, format_for
from attn_backend.kernels.pytorch.tiles import TileGroup
from attn_backend.kv import CACHE_FORMATS, CacheFormat
from attn_backend.spec import Batch, Problem, Scoring


class KeyStep(NamedTuple):
    slots: Index  # into k and v
    keys: torch.Tensor  # [tiles, KV heads, keys, columns]
    logits: torch.Tensor  # -inf where masked
    tanh: torch.Tensor | None  # of the softcap
    absent: torch.Tensor | None  # [tiles, keys]: indices that name no slot, and were read elsewhere


def row_index(group: TileGroup, batch: Batch) -> Index:
    """Where the group's rows are in q."""
    if batch.cu_seqlens_q is None:
        return group.request.expand_as(group.row), group.row
    return (group.row,)


def key_steps(
    query: torch.Tensor,
    k: torch.Tensor,
    group: TileGroup,
    batch: Batch,
    problem: Problem,
    scoring: Scoring,
) -> Iterator[KeyStep]:
    """The keys that the group can see, a step at a time."""
    scale = logit_scale(scoring, group, problem)
    visible_start = group.visible_start[:, None, None, :, None]
    visible_stop = group.visible_stop[:, None, None, :, None]
    offsets = torch.arange(group.keys_per_step, device=query.device)
    for step in range(group.steps if len(k) else 0):
        positions = group.origin + step * group.keys_per_step + offsets
        slots = _slots(positions, group, batch, problem)
        absent = None
        if problem.indexed:
            absent = (slots[0] < 0) | (slots[0] >= len(k))
            slots = (slots[0].masked_fill(absent, 0), slots[1])
        positions = positions[:, None, None, None, :]

        keys, tanh = gather(k, slots, problem.key_format), None
        logits = per_kv_head(query, keys.mT).mul_(scale)
        if problem.softcap:
            tanh = logits.div_(problem.softcap).tanh_()
            logits = tanh * problem.softcap
        if scoring.alibi_slopes is not None:
            distance = (group.diagonal[:, None, None, :, None] - positions).abs()
            logits -= per_tile(scoring.alibi_slopes, group, problem) * distance
        logits.masked_fill_((positions < visible_start) | (positions >= visible_stop), -torch.inf)
        if absent is not None:
            logits.masked_fill_(absent[:, None, None, None, :], -torch.inf)
        yield KeyStep(slots, keys, logits, tanh, absent)


def _slots(keys: torch.Tensor, group: TileGroup, batch: Batch, problem: Problem) -> Index:
    """Where `keys` [tiles, keys] are stored.

    A key that the tile cannot see may hold NaN or lie on no page, so its nearest visible
    neighbour is read instead, and then masked.
    """
    stored = group.first_key + keys.clamp(group.lowest_key, group.highest_key)
    return finder_for(problem.key_source).find(batch, problem, group.request, stored)


def gather(
    tensor: torch.Tensor, index: Index, stored_as: CacheFormat | None = None
) -> torch.Tensor:
    """The indexed tokens, as contiguous float32 [tiles, heads, tokens, columns].

    A tensor other than k and v is in the format of its dtype.
    """
    tokens = format_for(stored_as or CACHE_FORMATS[tensor.dtype]).load(tensor, index)
    return tokens.transpose(1, 2).to(
        torch.float32, memory_format=torch.contiguous_format, copy=True
    )


def per_kv_head(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, with a KV head's query heads folded into the rows so that none copies it."""
    return (left.flatten(2, 3) @ right).unflatten(2, left.shape[2:4])


def per_tile(factor: torch.Tensor, group: TileGroup, problem: Problem) -> torch.Tensor:
    """One value, [heads] or [requests, heads], shaped to broadcast over the working tensors."""
    if factor.numel() == 1:
        return factor.reshape(())
    factor = factor[group.request[:, 0]] if factor.dim() == 2 else factor[None]
    return factor.reshape(len(factor), problem.kv_heads, -1, 1, 1)


def logit_scale(scoring: Scoring, group: TileGroup, problem: Problem) -> torch.Tensor:
    scale = torch.full((), scoring.softmax_scale, dtype=torch.float32, device=group.row.device)
    if scoring.request_scales is not None:
        scale = scale * scoring.request_scales[group.request][..., None, None, None]
    for descale in (scoring.q_descale, scoring.k_descale):
        if descale is not None:
            scale = scale * per_tile(descale, group, problem)
    return scale


def by_row(tensor: torch.Tensor) -> torch.Tensor:
    """A working tensor as [tiles, rows, query heads, columns]."""
    return tensor.flatten(1, 2).transpose(1, 2)
