"""Online softmax over one group of tiles, in float32.

Working tensors are [tiles, KV heads, query heads per KV head, rows, keys or columns].
"""

from __future__ import annotations

import torch

from attn_backend.kernels.pytorch.tiles import TileGroup
from attn_backend.spec import FP8, Batch, Operands, Problem, Scoring

Index = tuple[torch.Tensor, ...]

# A finite start for the running maximum keeps rows without keys free of inf - inf.
_LOWEST = torch.finfo(torch.float32).min


def attend(
    group: TileGroup, batch: Batch, problem: Problem, operands: Operands, scoring: Scoring
) -> None:
    """Write the output and the LSE of the group's rows."""
    heads = (problem.kv_heads, problem.group_size)
    device = group.row.device
    rows: Index = (group.row,)
    if batch.cu_seqlens_q is None:
        rows = (group.request.expand_as(group.row), group.row)
    query = _gather(operands.q, rows).unflatten(1, heads)
    scale = _logit_scale(scoring, group, problem)
    visible_start = group.visible_start[:, None, None, :, None]
    visible_stop = group.visible_stop[:, None, None, :, None]

    row_max = query.new_full((*query.shape[:-1], 1), _LOWEST)
    row_sum = torch.zeros_like(row_max)
    output = query.new_zeros((*query.shape[:-1], problem.value_size))
    offsets = torch.arange(group.keys_per_step, device=device)
    for step in range(group.steps):
        keys = group.origin + step * group.keys_per_step + offsets
        slots = _slots(keys, group, batch, problem)
        keys = keys[:, None, None, None, :]

        logits = _per_kv_head(query, _gather(operands.k, slots).mT).mul_(scale)
        if problem.softcap:
            logits.div_(problem.softcap).tanh_().mul_(problem.softcap)
        if scoring.alibi_slopes is not None:
            distance = (group.diagonal[:, None, None, :, None] - keys).abs()
            logits -= _per_tile(scoring.alibi_slopes, group, problem) * distance
        logits.masked_fill_((keys < visible_start) | (keys >= visible_stop), -torch.inf)

        new_max = torch.maximum(row_max, logits.amax(-1, keepdim=True))
        decay, weights = (row_max - new_max).exp_(), logits.sub_(new_max).exp_()
        row_max = new_max
        row_sum = row_sum * decay + weights.sum(-1, keepdim=True)
        output = output * decay + _per_kv_head(weights, _gather(operands.v, slots))

    if scoring.sinks is not None:
        sinks = _per_tile(scoring.sinks.float(), group, problem)
        new_max = torch.maximum(row_max, sinks)
        decay, row_max = (row_max - new_max).exp_(), new_max
        row_sum = row_sum * decay + (sinks - new_max).exp_()
        output *= decay
    output /= row_sum
    if scoring.v_descale is not None:
        output *= _per_tile(scoring.v_descale, group, problem)
    output.masked_fill_((row_sum == 0) | (visible_start == visible_stop), 0)

    owned = tuple(index[group.owned] for index in rows)
    operands.out[owned] = _by_row(output)[group.owned].to(operands.out.dtype)
    if operands.lse is not None:
        operands.lse.mT[owned] = _by_row(row_max + row_sum.log())[group.owned].squeeze(-1)


def _slots(keys: torch.Tensor, group: TileGroup, batch: Batch, problem: Problem) -> Index:
    """Where `keys` [tiles, keys] are stored.

    A key that the tile cannot see may hold NaN or lie on no page, so its nearest visible
    neighbour is read instead, and then masked.
    """
    stored = group.first_key + keys.clamp(group.lowest_key, group.highest_key)
    if batch.block_table is not None and problem.page_size is not None:
        pages = batch.block_table[group.request, stored // problem.page_size]
        return pages.long(), stored % problem.page_size
    return (stored,) if batch.cu_seqlens_k is not None else (group.request, stored)


def _gather(tensor: torch.Tensor, index: Index) -> torch.Tensor:
    """The indexed tokens, as contiguous float32 [tiles, heads, tokens, columns]."""
    tokens = tensor.view(torch.uint8)[index].view(FP8) if tensor.dtype == FP8 else tensor[index]
    return tokens.transpose(1, 2).to(
        torch.float32, memory_format=torch.contiguous_format, copy=True
    )


def _per_kv_head(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, with a KV head's query heads folded into the rows so that none copies it."""
    return (left.flatten(2, 3) @ right).unflatten(2, left.shape[2:4])


def _per_tile(factor: torch.Tensor, group: TileGroup, problem: Problem) -> torch.Tensor:
    """One value, [heads] or [requests, heads], shaped to broadcast over the working tensors."""
    if factor.numel() == 1:
        return factor.reshape(())
    factor = factor[group.request[:, 0]] if factor.dim() == 2 else factor[None]
    return factor.reshape(len(factor), problem.kv_heads, -1, 1, 1)


def _logit_scale(scoring: Scoring, group: TileGroup, problem: Problem) -> torch.Tensor:
    scale = torch.full((), scoring.softmax_scale, dtype=torch.float32, device=group.row.device)
    if scoring.request_scales is not None:
        scale = scale * scoring.request_scales[group.request][..., None, None, None]
    for descale in (scoring.q_descale, scoring.k_descale):
        if descale is not None:
            scale = scale * _per_tile(descale, group, problem)
    return scale


def _by_row(tensor: torch.Tensor) -> torch.Tensor:
    """A working tensor as [tiles, rows, query heads, columns]."""
    return tensor.flatten(1, 2).transpose(1, 2)
