"""The generic kernel, `csrc/kernels/generic/attention.cu`."""

from __future__ import annotations

import torch

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.generic.generations import Generation
from attn_backend.kernels.cuda.generic.tuning import Tuner, control_bytes
from attn_backend.kernels.cuda.variant import TYPES, Tiles, Variant, attention_config
from attn_backend.spec import FP8, Card, Problem


def variant(
    generation: Generation, card: Card, problem: Problem, decode_rows: int | None, shares: bool
) -> Variant:
    """With `decode_rows`, no request has more rows, and the prefill path can be left out."""
    tuner = Tuner(generation, card, problem)
    tuning = tuner.tune(decode_rows)
    prefill = tuning.prefill
    tiles = Tiles(
        decode_rows=tuning.decode.rows,
        decode_keys=tuning.decode.keys,
        decode_warps=tuning.decode.warps,
        prefill_rows=prefill.warps * prefill.rows if prefill else 0,
        prefill_keys=prefill.keys if prefill else 0,
    )
    shared_bytes = int(tuning.shared_bytes(problem))
    config = attention_config(
        problem,
        generation.target(card),
        tiles,
        shares=shares,
        operand=TYPES[_operand(generation, problem)],
        fp8_products=multiplies_in_fp8(generation, card, problem),
        alibi=bool(problem.alibi),
        warps=tuning.warps,
        control_bytes=control_bytes(tuning.warps),
        shared_bytes=shared_bytes,
        decode_buffers=tuning.decode.buffers,
        prefill_warp_rows=prefill.rows if prefill else 0,
        prefill_buffers=prefill.buffers if prefill else 0,
    )
    return Variant(
        target=generation.target(card),
        source=Source("generic/attention", config),
        threads=32 * tuning.warps,
        shared_bytes=shared_bytes,
        tiles=tiles,
        shares=shares,
        costs=tuner.costs(tuning),
        blocks_per_sm=tuner.blocks_per_sm(tuning),
    )


def multiplies_in_fp8(generation: Generation, card: Card, problem: Problem) -> bool:
    """Whether the prefill path does, for Q K. An instruction takes 32 columns."""
    has_cores = generation.target(card).isa >= 89
    return has_cores and problem.q_dtype == FP8 and problem.head_size % 32 == 0


def _operand(generation: Generation, problem: Problem) -> torch.dtype:
    """What K and V become. Both 16-bit types hold every FP8 value."""
    if problem.compact or not problem.key_format.quantised:
        return problem.q_dtype
    if not generation.has_tensor_cores:
        return torch.bfloat16  # It needs no float16 arithmetic, which sm_61 all but lacks.
    return torch.float16 if problem.q_dtype == FP8 else problem.q_dtype
