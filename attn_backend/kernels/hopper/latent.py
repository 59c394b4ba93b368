"""The kernel for MLA's latent cache, `csrc/latent.cu`."""

from __future__ import annotations

from dataclasses import replace

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.decode import CONTROL_BYTES
from attn_backend.kernels.cuda.sources import Costs, Tiles, Variant, attention_config
from attn_backend.kernels.hopper.variants import TARGET, wgmma_widths
from attn_backend.spec import Limits, Problem

SIZES = (576, 512)  # of K's head and of V's

_ROWS = _KEYS = 64
_SHARED_BYTES = 227 * 1024


def folded(problem: Problem) -> Problem:
    """The query heads in groups that fit a unit, as if each group had a KV head of its own."""
    heads = problem.q_heads
    group = max(size for size in range(1, _ROWS + 1) if heads % size == 0)
    return replace(problem, kv_heads=heads // group)


def variant(problem: Problem, limits: Limits) -> Variant:
    tiles = Tiles(
        decode_rows=0, decode_keys=16, decode_warps=1, prefill_rows=_ROWS, prefill_keys=_KEYS
    )
    config = attention_config(
        problem,
        TARGET,
        tiles,
        control_bytes=CONTROL_BYTES,
        shared_bytes=_SHARED_BYTES,
        largest_group=_ROWS,
    )
    rows = min(problem.q_heads * (limits.query_len or limits.tokens), _ROWS)
    # Fitted on an H100.
    costs = Costs(
        decode_step_cost=1,
        decode_unit_cost=1,
        decode_merge_cost=1,
        decode_piece_cost=1,
        prefill_step_cost=1700,
        prefill_unit_cost=3000,
        prefill_merge_cost=4000,
        prefill_piece_cost=16 * rows,
        prefill_shared_piece_cost=160,
    )
    return Variant(
        target=TARGET,
        source=Source("latent", config + wgmma_widths({_KEYS, 128})),
        threads=512,
        shared_bytes=_SHARED_BYTES,
        tiles=tiles,
        costs=costs,
    )
