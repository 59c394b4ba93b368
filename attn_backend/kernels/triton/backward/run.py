"""Launch the backward kernels. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import replace

import torch

from attn_backend.checks import is_aligned
from attn_backend.kernels.cards import describe
from attn_backend.kernels.gradients import Gradients
from attn_backend.kernels.triton import arguments, launch
from attn_backend.kernels.triton.backward.records import RowStatistics, Tensors
from attn_backend.kernels.triton.backward.variants import sources
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring


def backward(
    problem: Problem,
    limits: Limits,
    batch: Batch,
    scoring: Scoring,
    operands: Operands,
    gradients: Gradients,
) -> None:
    q, k, v, out, lse = operands
    gradients.clear()
    by_token = (q, k, v, out, gradients.out, gradients.q, gradients.k, gradients.v)
    by_row = (lse, gradients.lse, gradients.delta)
    tensors = Tensors(*map(arguments.tokens, by_token), *map(arguments.per_row, by_row))

    problem = replace(problem, aligned=all(map(is_aligned, by_token)))
    for_queries, for_keys = sources(describe(q.device), problem)
    held = for_queries.constants[0].held
    row_tiles, key_tiles = (batch.requests + x.shape[:-2].numel() // held for x in (q, k))
    scratch = q.new_empty((3, problem.q_heads, row_tiles, held), dtype=torch.float32)
    reference, offset, delta = (part.data_ptr() for part in scratch)
    renormalised = q.new_empty((problem.q_heads, row_tiles), dtype=torch.int32)
    shared = (
        tensors,
        RowStatistics(reference, offset, delta, renormalised.data_ptr(), row_tiles),
        arguments.lengths(batch, batch.padded_keys),
        arguments.logits(scoring, problem.softcap),
        arguments.geometry(problem),
    )
    sinks = arguments.sinks(scoring)
    launch.load(for_queries, q.device).launch((row_tiles * problem.q_heads, 1), *shared, sinks)
    launch.load(for_keys, q.device).launch((key_tiles * problem.kv_heads, 1), *shared)
    gradients.fill_sinks(scoring, operands)
