"""Attention over one group of tiles, in float32."""

from __future__ import annotations

from attn_backend.kernels.pytorch.kv import fp8
from attn_backend.kernels.pytorch.kv.rotation import rotate, rotate_back
from attn_backend.kernels.pytorch.scores import (
    by_row,
    gather,
    key_steps,
    per_kv_head,
    per_tile,
    row_index,
)
from attn_backend.kernels.pytorch.softmax import OnlineSoftmax
from attn_backend.kernels.pytorch.tiles import TileGroup
from attn_backend.kv import rotation_block
from attn_backend.spec import FP8S, Batch, Operands, Problem, Scoring


def attend(
    group: TileGroup, batch: Batch, problem: Problem, operands: Operands, scoring: Scoring
) -> None:
    """Write the output and the LSE of the group's rows."""
    rows = row_index(group, batch)
    query = gather(operands.q, rows).unflatten(1, (problem.kv_heads, problem.group_size))

    if problem.key_format.rotated:
        query = rotate(query) / rotation_block(problem.head_size)

    softmax = OnlineSoftmax(query)
    output = query.new_zeros((*query.shape[:-1], problem.value_size))
    for step in key_steps(query, operands.k, group, batch, problem, scoring):
        decay, weights = softmax.step(step.logits)
        values = gather(operands.v, step.slots, problem.value_format)
        if step.absent is not None:
            values.masked_fill_(step.absent[:, None, :, None], 0)
        output = output * decay + per_kv_head(weights, values)

    if scoring.sinks is not None:
        output *= softmax.add_sinks(per_tile(scoring.sinks, group, problem))
    output /= softmax.row_sum
    if problem.value_format.rotated:
        output = rotate_back(output)
    if scoring.v_descale is not None:
        output *= per_tile(scoring.v_descale, group, problem)
    keyless = (group.visible_start == group.visible_stop)[:, None, None, :, None]
    output.masked_fill_((softmax.row_sum == 0) | keyless, 0)

    owned = tuple(index[group.owned] for index in rows)
    if problem.out_dtype in FP8S:
        fp8.store(operands.out, owned, by_row(output)[group.owned], scoring.out_descale)
    else:
        operands.out[owned] = by_row(output)[group.owned].to(operands.out.dtype)
    if operands.lse is not None:
        operands.lse.mT[owned] = by_row(softmax.lse)[group.owned].squeeze(-1)
