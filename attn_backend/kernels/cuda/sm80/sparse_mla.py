"""The sparse MLA kernel, `csrc/kernels/sm80/sparse_mla.cu`."""

from __future__ import annotations

from functools import lru_cache

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda import latent
from attn_backend.kernels.cuda.variant import Costs, Target, Tiles, Variant, attention_config
from attn_backend.spec import FP8S, Problem

_KEYS = 32
_MOST_ROWS = 32
_BAND_WARPS = 4  # to sixteen rows


def refusal(problem: Problem) -> str | None:
    if problem.q_dtype in FP8S:
        return "with indexed keys it takes 16-bit queries"
    if problem.batch_invariant:
        return "with indexed keys it is not batch invariant"
    return latent.latent_refusal(problem)


def folded(problem: Problem) -> Problem:
    return latent.folded(problem, _MOST_ROWS)


@lru_cache(maxsize=1024)  # `attention` asks at every call.
def variant(problem: Problem, target: Target, bytes_per_ns: int, sm_bytes: int) -> Variant:
    """To the planner, a whole block is one warp of the decode path."""
    rows = 16 if folded(problem).group_size <= 16 else _MOST_ROWS
    tiles = Tiles(decode_rows=rows, decode_keys=_KEYS, decode_warps=1)
    warps = rows // 16 * _BAND_WARPS
    tile_bytes = _KEYS * (2 * problem.head_size + 16)
    shared_bytes = int(2 * tile_bytes + warps * 16 * _KEYS * 4)
    config = attention_config(
        problem,
        target,
        tiles,
        merger_columns=int(problem.value_size) // _BAND_WARPS,
        shared_bytes=shared_bytes,
    )
    blocks = min(sm_bytes // (shared_bytes + 1024), 8 // warps)
    byte_ns = blocks / bytes_per_ns
    return Variant(
        target=target,
        source=Source("sm80/sparse_mla", config),
        threads=32 * warps,
        shared_bytes=shared_bytes,
        tiles=tiles,
        # Estimates from the bytes that each part moves. None is measured.
        costs=Costs(
            decode_step_cost=round(tile_bytes * byte_ns),
            decode_tile_cost=3000,
            decode_merge_cost=2000,
            decode_split_cost=round(rows * problem.value_size * byte_ns / 2),
        ),
        blocks_per_sm=blocks,
    )
