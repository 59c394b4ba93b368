"""The backward pass, over the forward pass's tiles. It rebuilds the weights from the LSE."""

from __future__ import annotations

import torch

from attn_backend.kernels.gradients import LARGE_LSE, Gradients, logit_noise
from attn_backend.kernels.pytorch.kv import Index
from attn_backend.kernels.pytorch.scores import (
    by_row,
    gather,
    key_steps,
    logit_scale,
    per_kv_head,
    per_tile,
    row_index,
)
from attn_backend.kernels.pytorch.softmax import OnlineSoftmax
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
    gradients.clear()
    sums = gradients._replace(k=gradients.k.float(), v=gradients.v.float())
    with torch.autocast(device.type, enabled=False):
        for group in cut_tiles(read_requests(batch, problem, limits), problem, device):
            _add_group(group, batch, problem, operands, scoring, sums)
    gradients.k.copy_(sums.k)
    gradients.v.copy_(sums.v)
    gradients.fill_sinks(scoring, operands)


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
    # A weight is exp(logit - reference - offset).
    reference, offset, delta = lse, None, (out * d_out).sum(-1, keepdim=True)
    if (large := lse.abs() > LARGE_LSE).any():
        anew = _renormalise(query, d_out, lse, delta, group, batch, problem, operands, scoring)
        usual = (lse, torch.zeros_like(lse), delta)
        reference, offset, delta = (x.where(large, y) for x, y in zip(anew, usual, strict=True))
    if gradients.lse is not None:
        delta -= load(gradients.lse.mT[..., None])
    owned = tuple(index[group.owned] for index in rows)
    gradients.delta.mT[owned] = by_row(delta)[group.owned].squeeze(-1)
    delta.masked_fill_(idle, 0)

    scale, d_query = logit_scale(scoring, group, problem), torch.zeros_like(query)
    for step in key_steps(query, operands.k, group, batch, problem, scoring):
        logits = step.logits.sub_(reference)
        weights = (logits if offset is None else logits.sub_(offset)).exp_()
        d_logits = per_kv_head(d_out, gather(operands.v, step.slots).mT).sub_(delta).mul_(weights)
        if step.tanh is not None:
            d_logits *= 1 - step.tanh.square()
        d_logits *= scale
        d_query += per_kv_head(d_logits, step.keys)
        for total, left, right in ((gradients.k, d_logits, query), (gradients.v, weights, d_out)):
            part = left.flatten(2, 3).mT @ right.flatten(2, 3)
            _add_at(total, step.slots, part.transpose(1, 2))
    gradients.q[owned] = by_row(d_query)[group.owned].to(gradients.q.dtype)


def _renormalise(
    query: torch.Tensor,
    d_out: torch.Tensor,
    lse: torch.Tensor,
    out_dot: torch.Tensor,
    group: TileGroup,
    batch: Batch,
    problem: Problem,
    operands: Operands,
    scoring: Scoring,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's reference and offset, and a new `out_dot`: out · d_out. See gradients.py."""
    softmax, weighted, key_norm = OnlineSoftmax(query), torch.zeros_like(lse), torch.zeros_like(lse)
    for step in key_steps(query, operands.k, group, batch, problem, scoring):
        decay, weights = softmax.step(step.logits)
        d_weights = per_kv_head(d_out, gather(operands.v, step.slots).mT)
        weighted = weighted * decay + (weights * d_weights).sum(-1, keepdim=True)
        key_norm = key_norm.maximum(step.keys.norm(dim=-1).amax(-1)[..., None, None, None])
    if scoring.sinks is not None:
        weighted *= softmax.add_sinks(per_tile(scoring.sinks, group, problem))

    size = logit_scale(scoring, group, problem) * query.norm(dim=-1, keepdim=True) * key_norm
    shortfall = lse - softmax.lse
    whole = shortfall <= logit_noise(problem.head_size) * (size + lse.abs())
    offset = softmax.row_sum.log() + shortfall.masked_fill(whole, 0)
    # Taken from the same weights, it cancels exactly where one key has them all.
    return softmax.row_max, offset, (weighted / softmax.row_sum).where(whole, out_dot)


def _add_at(total: torch.Tensor, slots: Index, part: torch.Tensor) -> None:
    """`total[slots] += part`, by the operation that sums repeated slots in a fixed order."""
    if not total.is_cpu:
        total.index_put_(slots, part, accumulate=True)
        return
    flat = slots[0] if len(slots) == 1 else slots[0] * total.shape[1] + slots[1]
    total.flatten(0, -3).index_add_(0, flat.flatten(), part.flatten(0, 1))
