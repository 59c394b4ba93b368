"""The backward pass, over the forward pass's tiles. It rebuilds the weights from the LSE."""

from __future__ import annotations

import torch

from attn_backend.kernels.gradients import Gradients
from attn_backend.kernels.pytorch.scores import (
    Index,
    by_row,
    gather,
    key_steps,
    logit_scale,
    per_kv_head,
    row_index,
)
from attn_backend.kernels.pytorch.tiles import TileGroup, cut_tiles
from attn_backend.kernels.requests import read_requests
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring


def backward(
    problem: Problem,
    limits: Limits,
    batch: Batch,
    scoring: Scoring,
    operands: Operands,
    gradients: Gradients,
) -> None:
    device = operands.q.device
    sums = gradients._replace(k=gradients.k.float(), v=gradients.v.float())
    with torch.autocast(device.type, enabled=False):
        for group in cut_tiles(read_requests(batch, problem, limits), problem, device):
            _add_group(group, batch, problem, operands, scoring, sums)
    gradients.k.copy_(sums.k)
    gradients.v.copy_(sums.v)


def _add_group(
    group: TileGroup,
    batch: Batch,
    problem: Problem,
    operands: Operands,
    scoring: Scoring,
    gradients: Gradients,
) -> None:
    assert operands.lse is not None
    rows = row_index(group, batch)
    # Such a row may hold NaN, which a weight of 0 would not keep out of the keys' sums.
    idle = (~group.owned | (group.visible_start == group.visible_stop))[:, None, None, :, None]

    def load(tensor: torch.Tensor) -> torch.Tensor:
        return gather(tensor, rows).unflatten(1, (problem.kv_heads, problem.group_size))

    query, out, d_out, lse = (
        load(x).masked_fill_(idle, 0)
        for x in (operands.q, operands.out, gradients.out, operands.lse.mT[..., None])
    )
    delta = (out * d_out).sum(-1, keepdim=True)
    if gradients.lse is not None:
        delta -= load(gradients.lse.mT[..., None])
    owned = tuple(index[group.owned] for index in rows)
    gradients.delta.mT[owned] = by_row(delta)[group.owned].squeeze(-1)
    delta.masked_fill_(idle, 0)

    scale, d_query = logit_scale(scoring, group, problem), torch.zeros_like(query)
    for step in key_steps(query, operands.k, group, batch, problem, scoring):
        weights = step.logits.sub_(lse).exp_()
        d_logits = per_kv_head(d_out, gather(operands.v, step.slots).mT).sub_(delta).mul_(weights)
        if step.tanh is not None:
            d_logits *= 1 - step.tanh.square()
        d_logits *= scale
        d_query += per_kv_head(d_logits, step.keys)
        for total, left, right in ((gradients.k, d_logits, query), (gradients.v, weights, d_out)):
            share = left.flatten(2, 3).mT @ right.flatten(2, 3)
            _add_at(total, step.slots, share.transpose(1, 2))
    gradients.q[owned] = by_row(d_query)[group.owned].to(gradients.q.dtype)


def _add_at(total: torch.Tensor, slots: Index, share: torch.Tensor) -> None:
    """`total[slots] += share`, by the operation that sums repeated slots in a fixed order."""
    if not total.is_cpu:
        total.index_put_(slots, share, accumulate=True)
        return
    flat = slots[0] if len(slots) == 1 else slots[0] * total.shape[1] + slots[1]
    total.flatten(0, -3).index_add_(0, flat.flatten(), share.flatten(0, 1))
