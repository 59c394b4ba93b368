"""All of the family's heuristics: tile shapes, and the costs that the planner balances."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attn_backend.spec import FP8, Limits, Problem

SM_SHARED_BYTES = 228 * 1024

CONTROL_BYTES = 3072  # barriers and work records, ahead of the tiles
OUTPUT_SLAB_BYTES = 2048  # per consumer warp
SMALL_WINDOW = 256

_SOFTMAX_CYCLES = 1.5  # per key and warpgroup, beyond what the matrix products hide
_LOADED_GHZ = 1.6


@dataclass(frozen=True, kw_only=True)
class DecodeTiling:
    rows: int
    """Query heads times tokens in a unit."""
    keys: int
    """Per warp and step."""
    warps: int
    stages: int
    prefetch_tiles: int
    """Drawn into L2 while the previous kernel still runs."""

    def stage_bytes(self, problem: Problem) -> int:
        return 2 * self.keys * problem.head_size * problem.kv_dtype.itemsize

    def shared_bytes(self, problem: Problem) -> int:
        return CONTROL_BYTES + self.warps * self.stages * self.stage_bytes(problem)


@dataclass(frozen=True, kw_only=True)
class PrefillTiling:
    groups: int
    """Consumer warpgroups, of 64 rows each."""
    keys: int
    query_stages: int
    key_stages: int
    value_stages: int
    narrow_stages: int = 2
    """Of FP8 tiles that wait to be widened."""

    @property
    def rows(self) -> int:
        return 64 * self.groups

    def shared_bytes(self, problem: Problem) -> int:
        q_size = problem.q_dtype.itemsize
        widened = (problem.kv_dtype == FP8) + (problem.kv_dtype != problem.q_dtype)
        per_key = self.key_stages * q_size + self.value_stages * 2 + self.narrow_stages * widened
        tiles = problem.head_size * (self.query_stages * self.rows * q_size + self.keys * per_key)
        return CONTROL_BYTES + tiles + 4 * self.groups * OUTPUT_SLAB_BYTES


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Nanoseconds on one SM. `plan/line.cuh` says what each means."""

    decode_step_cost: int
    decode_unit_cost: int
    decode_merge_cost: int
    decode_piece_cost: int
    prefill_step_cost: int = 0
    prefill_unit_cost: int = 0
    prefill_merge_cost: int = 0
    prefill_piece_cost: int = 0
    prefill_shared_piece_cost: int = 0


@dataclass(frozen=True)
class Tuning:
    decode: DecodeTiling
    prefill: PrefillTiling | None
    """None for the lean entry."""
    costs: Costs


def tune(problem: Problem, limits: Limits) -> Tuning:
    longest = min(limits.query_len or limits.tokens, limits.tokens) * problem.group_size
    if longest <= (16 if problem.head_size == 256 else 32) and not problem.batch_invariant:
        # Over few keys a unit is mostly epilogue, so more and lower units spread better.
        rows = min(longest, max(problem.group_size, 16)) if _has_small_window(problem) else longest
        decode, prefill = _lean_tiling(problem, _decode_rows(rows)), None
    else:
        prefill = _prefill_tiling(problem)
        decode = _mixed_decode_tiling(problem, _decode_rows(min(problem.group_size, 16)))
    return Tuning(decode, prefill, estimate_costs(problem, decode, prefill))


def _decode_rows(needed: int) -> int:
    return next(rows for rows in (8, 16, 32) if rows >= needed)


def _has_small_window(problem: Problem) -> bool:
    left, right = problem.window
    return 0 <= left < SMALL_WINDOW and right >= 0


def _row_bytes(problem: Problem) -> int:
    return problem.head_size * problem.kv_dtype.itemsize


def _lean_tiling(problem: Problem, rows: int) -> DecodeTiling:
    """Some 64 to 96 KiB in flight fill the memory's queues; more only shares them unfairly."""
    row_bytes = _row_bytes(problem)
    warps = 8 if problem.kv_dtype == FP8 and row_bytes <= 128 else 4
    keys = max(16384 // (warps * row_bytes), 16)
    return DecodeTiling(rows=rows, keys=keys, warps=warps, stages=3, prefetch_tiles=4)


def _mixed_decode_tiling(problem: Problem, rows: int) -> DecodeTiling:
    keys = max(4096 // _row_bytes(problem), 16)
    warps = 8 if _row_bytes(problem) <= 256 else 4
    return DecodeTiling(rows=rows, keys=keys, warps=warps, stages=3, prefetch_tiles=0)


def _prefill_tiling(problem: Problem) -> PrefillTiling:
    widens_keys = problem.kv_dtype != problem.q_dtype
    if problem.head_size == 64:
        keys, stages = (80, 4) if _has_small_window(problem) else (128, 3 if widens_keys else 4)
        return PrefillTiling(
            groups=3, keys=keys, query_stages=2, key_stages=stages, value_stages=stages
        )
    if problem.head_size == 128 and problem.q_dtype == FP8:
        return PrefillTiling(groups=3, keys=80, query_stages=2, key_stages=3, value_stages=3)
    if problem.head_size == 128:
        stages = 2 if widens_keys else 3
        return PrefillTiling(
            groups=3, keys=64, query_stages=2, key_stages=stages, value_stages=stages
        )
    keys = 48 if widens_keys else 64
    return PrefillTiling(groups=2, keys=keys, query_stages=1, key_stages=2, value_stages=2)


def estimate_costs(problem: Problem, decode: DecodeTiling, prefill: PrefillTiling | None) -> Costs:
    """The rates are one SM's, fitted to traces of an H100. The planner scales by the SM count."""
    # What an SM can draw when the others leave the memory to it. Short rows mean more arithmetic.
    bytes_per_ns = 65 if _row_bytes(problem) > 64 else 58
    partial_row_ns = 4 * problem.head_size / bytes_per_ns
    # In the lean kernel, up to about four pieces share a merge that has several tasks.
    merge_tasks = decode.rows // 8 * max(problem.head_size // (16 * decode.warps), 1)
    mergers = min(merge_tasks, 4) if prefill is None else 1
    costs = Costs(
        decode_step_cost=decode.warps * decode.stage_bytes(problem) // bytes_per_ns,
        # In a step of decodes alone, other SMs take up the memory while one changes units.
        decode_unit_cost=600 if prefill is None else 3600,
        decode_merge_cost=1200,
        decode_piece_cost=round(decode.rows * partial_row_ns / mergers),
    )
    if prefill is None:
        return costs
    matrix_cycles = problem.head_size / 16 * (0.75 if problem.q_dtype == FP8 else 1)
    key_ns = (matrix_cycles + _SOFTMAX_CYCLES) / _LOADED_GHZ  # for one warpgroup
    return replace(
        costs,
        prefill_step_cost=round(prefill.groups * prefill.keys * key_ns),
        # With one buffer for Q, a piece cannot fetch it while the one before runs.
        prefill_unit_cost=1500 if prefill.query_stages > 1 else 6000,
        prefill_merge_cost=max(3000, 24 * problem.head_size),
        prefill_piece_cost=round(prefill.rows * partial_row_ns / 2),
        prefill_shared_piece_cost=60,
    )
