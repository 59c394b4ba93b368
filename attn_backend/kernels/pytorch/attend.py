"""Online softmax over one group of tiles, in float32."""

from __future__ import annotations

import torch

from attn_backend.kernels.pytorch.scores import (
    by_row,
    gather,
    key_steps,
    per_kv_head,
    per_tile,
    row_index,
)
from attn_backend.kernels.pytorch.tiles import TileGroup
from attn_backend.spec import Batch, Operands, Problem, Scoring

# A finite start for the running maximum keeps rows without keys free of inf - inf.
_LOWEST = torch.finfo(torch.float32).min


def attend(
    group: TileGroup, batch: Batch, problem: Problem, operands: Operands, scoring: Scoring
) -> None:
    """Write the output and the LSE of the group's rows."""
    rows = row_index(group, batch)
    query = gather(operands.q, rows).unflatten(1, (problem.kv_heads, problem.group_size))

    row_max = query.new_full((*query.shape[:-1], 1), _LOWEST)
    row_sum = torch.zeros_like(row_max)
    output = query.new_zeros((*query.shape[:-1], problem.value_size))
    for slots, _, logits, _ in key_steps(query, operands.k, group, batch, problem, scoring):
        new_max = torch.maximum(row_max, logits.amax(-1, keepdim=True))
        decay, weights = (row_max - new_max).exp_(), logits.sub_(new_max).exp_()
        row_max = new_max
        row_sum = row_sum * decay + weights.sum(-1, keepdim=True)
        output = output * decay + per_kv_head(weights, gather(operands.v, slots))

    if scoring.sinks is not None:
        sinks = per_tile(scoring.sinks.float(), group, problem)
        new_max = torch.maximum(row_max, sinks)
        decay, row_max = (row_max - new_max).exp_(), new_max
        row_sum = row_sum * decay + (sinks - new_max).exp_()
        output *= decay
    output /= row_sum
    if scoring.v_descale is not None:
        output *= per_tile(scoring.v_descale, group, problem)
    keyless = (group.visible_start == group.visible_stop)[:, None, None, :, None]
    output.masked_fill_((row_sum == 0) | keyless, 0)

    owned = tuple(index[group.owned] for index in rows)
    operands.out[owned] = by_row(output)[group.owned].to(operands.out.dtype)
    if operands.lse is not None:
        operands.lse.mT[owned] = by_row(row_max + row_sum.log())[group.owned].squeeze(-1)
