"""Launch the backward kernels. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import replace

import torch

from attn_backend.checks import is_aligned
from attn_backend.kernels.cards import describe
from attn_backend.kernels.gradients import Gradients
from attn_backend.kernels.triton import arguments, launch
from attn_backend.kernels.triton.arguments import address
from attn_backend.kernels.triton.backward.records import Notes, Tensors
from attn_backend.kernels.triton.backward.variants import sources
from attn_backend.kernels.triton.records import Geometry, Lengths, Tokens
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
    by_token = (q, k, v, out, gradients.out, gradients.q, gradients.k, gradients.v)
    tensors = Tensors(
        *map(arguments.tokens, by_token), *map(_per_row, (lse, gradients.lse, gradients.delta))
    )
    lengths = Lengths(
        cu_seqlens_q=address(batch.cu_seqlens_q),
        cu_seqlens_k=address(batch.cu_seqlens_k),
        seqused_q=address(batch.seqused_q),
        seqused_k=address(batch.seqused_k),
        leftpad_k=address(batch.leftpad_k),
        requests=batch.requests,
        padded_queries=batch.padded_queries,
        key_room=batch.padded_keys,
    )
    left, right = problem.reach
    geometry = Geometry(problem.kv_heads, problem.group_size, left, right, key_alignment=1)
    logits = arguments.logits(scoring, problem.softcap)

    problem = replace(problem, aligned=all(map(is_aligned, by_token)))
    for_queries, for_keys = sources(describe(q.device), problem)
    held = for_queries.constants[0].held
    query_slots, key_slots = (batch.requests + x.shape[:-2].numel() // held for x in (q, k))
    scratch = q.new_empty((2, problem.q_heads, query_slots, held), dtype=torch.float32)
    notes = Notes(scratch[0].data_ptr(), scratch[1].data_ptr(), query_slots)
    for source, blocks in (
        (for_queries, query_slots * problem.q_heads),
        (for_keys, key_slots * problem.kv_heads),
    ):
        launch.load(source, q.device).launch((blocks, 1), tensors, notes, lengths, logits, geometry)


def _per_row(tensor: torch.Tensor | None) -> Tokens:
    """Of a tensor in the LSE's layout."""
    return Tokens(0, 0, 0, 0) if tensor is None else arguments.tokens(tensor.mT[..., None])
