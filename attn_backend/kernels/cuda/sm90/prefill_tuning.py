"""The prefill kernel's heuristics: tile shapes, and the costs that the planner balances.

Tilings and costs take a problem that is padded already: by `pad` for the decode path, and by
`pad_for_prefill` for the prefill path.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from attn_backend.kernels.cuda.sm80.decode import (
    CONTROL_BYTES,
    DecodeTiling,
    bytes_per_ns,
    compact_keys,
    decode_rows,
    has_small_window,
    pad,
    row_bytes,
)
from attn_backend.kernels.cuda.variant import Costs
from attn_backend.spec import FP8, Problem

OUTPUT_SLAB_BYTES = 2048  # per consumer warp
UNUSED_DECODE = DecodeTiling(rows=8, keys=16, warps=1, stages=3, prefetch_tiles=0)

_TILE_WIDTHS = (64, 128, 192, 256)
_SOFTMAX_CYCLES = 1.5  # per key and warpgroup, beyond what the matrix products hide
_LOADED_GHZ = 1.6
_COMPACT_SLOWDOWN = 1.15


@dataclass(frozen=True, kw_only=True)
class PrefillTiling:
    warpgroups: int
    """Consumers, of 64 rows each."""
    keys: int
    query_stages: int
    key_stages: int
    value_stages: int
    quantised_stages: int = 2
    """Of tiles that wait to be dequantised."""

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    def shared_bytes(self, problem: Problem) -> int:
        key_bytes, value_bytes = (
            problem.head_size * problem.q_dtype.itemsize,
            2 * problem.value_size,
        )
        waiting = problem.value_size * problem.key_format.quantised
        if problem.kv_dtype != problem.q_dtype:
            waiting = problem.token_bytes
        tiles = key_bytes * (self.query_stages * self.rows + self.key_stages * self.keys)
        tiles += self.keys * (self.value_stages * value_bytes + self.quantised_stages * waiting)
        return CONTROL_BYTES + tiles + 4 * self.warpgroups * OUTPUT_SLAB_BYTES


def is_expanded(problem: Problem) -> bool:
    """MLA's prompts have tiles of their own, and no decode path."""
    return (problem.head_size, problem.value_size) == (192, 128)


def pad_for_prefill(problem: Problem) -> Problem:
    """`problem` with heads as wide as the prefill path's tiles."""
    return problem if is_expanded(problem) else pad(problem, _TILE_WIDTHS)


def decode_tiling(problem: Problem) -> DecodeTiling:
    rows = decode_rows(min(problem.group_size, 16))
    keys = max(4096 // row_bytes(problem), 16)
    warps = 8 if row_bytes(problem) <= 256 else 4
    if problem.compact:
        keys, warps = min(compact_keys(problem, rows), 32), 8 if problem.head_size <= 128 else 4
    return DecodeTiling(rows=rows, keys=keys, warps=warps, stages=3, prefetch_tiles=0)


def prefill_tiling(problem: Problem) -> PrefillTiling:
    dequantises_keys = problem.kv_dtype != problem.q_dtype
    if problem.head_size == 64:
        keys = 80 if has_small_window(problem) else 96 if problem.compact else 128
        stages = 3 if dequantises_keys and keys == 128 else 4
        return PrefillTiling(
            warpgroups=3, keys=keys, query_stages=2, key_stages=stages, value_stages=stages
        )
    if problem.value_size == 128 and problem.q_dtype == FP8:
        return PrefillTiling(warpgroups=3, keys=80, query_stages=2, key_stages=3, value_stages=3)
    if problem.value_size == 128:
        stages, query_stages = 2 if dequantises_keys else 3, 2 if problem.head_size == 128 else 1
        return PrefillTiling(
            warpgroups=3, keys=64, query_stages=query_stages, key_stages=stages, value_stages=stages
        )
    if problem.head_size == 192:
        keys = 64 if dequantises_keys else 96
        return PrefillTiling(warpgroups=2, keys=keys, query_stages=1, key_stages=2, value_stages=2)
    keys = 48 if dequantises_keys else 64
    if problem.compact and problem.token_bytes > 512:
        keys = 32  # The scales would not fit.
    return PrefillTiling(warpgroups=2, keys=keys, query_stages=1, key_stages=2, value_stages=2)


def prefix_tiling(problem: Problem) -> PrefillTiling:
    """Beside the decode kernel's tiles, which need the registers that two consumers can have."""
    if problem.head_size > 128:
        return prefill_tiling(problem)
    roomy = problem.head_size == 64 or problem.q_dtype == FP8
    keys = 96 if problem.head_size == 128 and problem.kv_dtype != problem.q_dtype else 128
    stages = 4 if problem.head_size == 64 else 2
    return PrefillTiling(
        warpgroups=2,
        keys=keys,
        query_stages=2 if roomy or keys == 128 else 1,
        key_stages=stages,
        value_stages=stages,
    )


def registers(problem: Problem, prefill: PrefillTiling) -> tuple[int, int]:
    """Of a producer thread and of a consumer thread. Dequantising is much faster with more."""
    if prefill.warpgroups == 2:
        return (56, 224) if problem.compact else (40, 232)
    has_room = prefill.keys < 128
    return (56, 152) if problem.kv_dtype != problem.q_dtype and has_room else (32, 160)


def add_prefill_costs(costs: Costs, problem: Problem, prefill: PrefillTiling) -> Costs:
    """The rates are one SM's, fitted to traces of an H100. The planner scales by the SM count."""
    partial_row_ns = 4 * problem.value_size / bytes_per_ns(problem)
    matrix_cycles = (
        problem.head_size / (2 if problem.q_dtype == FP8 else 1) + problem.value_size
    ) / 32
    key_ns = (matrix_cycles + _SOFTMAX_CYCLES) / _LOADED_GHZ  # for one warpgroup
    key_ns *= _COMPACT_SLOWDOWN if problem.compact else 1
    # With one buffer for Q, a work item cannot fetch it while the one before runs.
    tile_ns = 1500 if prefill.query_stages > 1 else 6000
    rotation_ns = problem.key_format.rotated * problem.head_size * prefill.warpgroups * 10
    return replace(
        costs,
        prefill_step_cost=round(prefill.warpgroups * prefill.keys * key_ns),
        prefill_tile_cost=tile_ns + rotation_ns,
        prefill_merge_cost=max(3000, 24 * problem.value_size),
        prefill_split_cost=round(prefill.rows * partial_row_ns / 2),
        prefill_shared_split_cost=60,
    )
