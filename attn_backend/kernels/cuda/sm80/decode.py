"""The tiles and costs of the decode path, and the decode kernel, which is that path alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.variant import Costs, Target, Tiles, Variant, attention_config
from attn_backend.spec import Limits, Problem

HEAD_SIZES = (64, 128, 256)  # of the tiles
CONTROL_BYTES = 3072  # barriers and work records, ahead of the tiles

_SMALL_WINDOW = 256
_MOST_STAGES = 6
_COMPACT_STAGE_BYTES = 6400


@dataclass(frozen=True, kw_only=True)
class DecodeTiling:
    rows: int
    """Query heads times tokens in a work tile."""
    keys: int
    """Per warp and step."""
    warps: int
    stages: int
    prefetch_tiles: int
    """Drawn into L2 while the previous kernel still runs."""

    def stage_bytes(self, problem: Problem) -> int:
        return self.keys * problem.token_bytes

    def shared_bytes(self, problem: Problem) -> int:
        return CONTROL_BYTES + self.warps * self.stages * self.stage_bytes(problem)

    def settings(self, problem: Problem) -> dict[str, int]:
        return {
            "control_bytes": CONTROL_BYTES,
            "decode_columns": int(problem.head_size),
            "decode_stages": self.stages,
            "decode_prefetch_tiles": self.prefetch_tiles,
        }


@lru_cache(maxsize=1024)  # `attention` asks at every call.
def pad(problem: Problem, sizes: tuple[int, ...] = HEAD_SIZES) -> Problem:
    """`problem` as tiles hold it: both heads filled with zeros to the next of `sizes`."""
    size = next(size for size in sizes if size >= max(problem.head_size, problem.value_size))
    return replace(problem, head_size=size, value_size=size)


def serves(problem: Problem) -> bool:
    """Whether this path takes `problem` without padding."""
    sized = problem.head_size in HEAD_SIZES and problem.value_size == problem.head_size
    return sized and not problem.alibi


def has_small_window(problem: Problem) -> bool:
    left, right = problem.window
    return 0 <= left < _SMALL_WINDOW and right >= 0


def row_bytes(problem: Problem) -> int:
    """The mean of a key's and a value's."""
    return problem.token_bytes // 2


def compact_keys(problem: Problem, rows: int) -> int:
    """Of a warp's step on a compact cache: some 4 KiB, and room to leave eight rows of output."""
    wanted = min(_COMPACT_STAGE_BYTES // problem.token_bytes, 64 if rows == 8 else 32)
    least = -(-32 * problem.value_size // problem.token_bytes)
    return max(1 << wanted.bit_length() - 1, 1 << (least - 1).bit_length())


def decode_rows(needed: int) -> int:
    return next(rows for rows in (8, 16, 32) if rows >= needed)


def decode_only_rows(problem: Problem, limits: Limits) -> int | None:
    """The height of a work tile if the decode path alone suits every batch, else None."""
    longest = min(limits.query_len or limits.tokens, limits.tokens) * problem.group_size
    if longest > (16 if problem.value_size > 128 else 32) or problem.batch_invariant:
        return None
    # Over few keys a work tile is mostly epilogue, so more and lower tiles spread better.
    low = has_small_window(problem)
    return decode_rows(min(longest, max(problem.group_size, 16)) if low else longest)


@lru_cache(maxsize=1024)
def variant(problem: Problem, rows: int, target: Target, most_bytes: int, sm_bytes: int) -> Variant:
    """A block may take `most_bytes` of shared memory, on an SM that has `sm_bytes`."""
    padded = pad(problem)
    tiling = decode_only_tiling(problem, rows, most_bytes)
    tiles = Tiles(decode_rows=rows, decode_keys=tiling.keys, decode_warps=tiling.warps)
    # Two blocks of a launch must not land on one SM, where they would run at half speed.
    shared_bytes = int(max(tiling.shared_bytes(padded), sm_bytes // 2))
    config = attention_config(
        problem,
        target,
        tiles,
        shares=False,
        writes_cache=True,
        shared_bytes=shared_bytes,
        **tiling.settings(padded),
    )
    return Variant(
        target=target,
        source=Source("sm80/decode", config),
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes,
        tiles=tiles,
        costs=decode_costs(padded, tiling, alone=True),
        writes_cache=True,
    )


def decode_only_tiling(problem: Problem, rows: int, most_bytes: int) -> DecodeTiling:
    """Some 64 to 96 KiB in flight fill the memory's queues; more only shares them unfairly."""
    fill = (problem.head_size + problem.value_size) / (2 * pad(problem).head_size)  # not padding
    problem = pad(problem)
    width = row_bytes(problem)
    most_warps = 8 if problem.key_format.quantised and width <= 128 else 4
    keys = max(16384 // (most_warps * width), 16)
    if problem.compact:
        most_warps, keys = 8 if problem.head_size <= 128 else 4, compact_keys(problem, rows)
        fill = min(keys * problem.token_bytes / 4096, 1)
    choices = (
        DecodeTiling(rows=rows, keys=keys, warps=warps, stages=stages, prefetch_tiles=4)
        for warps in (most_warps, most_warps // 2)
        for stages in range(min(round(3 / fill), _MOST_STAGES), 1, -1)
    )
    return next(tiling for tiling in choices if tiling.shared_bytes(problem) <= most_bytes)


def bytes_per_ns(problem: Problem) -> int:
    """What an H100's SM can draw when the others leave the memory to it."""
    return 65 if row_bytes(problem) > 64 else 58  # Short rows mean more arithmetic.


def decode_costs(problem: Problem, tiling: DecodeTiling, *, alone: bool) -> Costs:
    """Fitted to traces of an H100. The planner scales by the number of blocks.

    `alone` is the decode kernel, and not the decode path beside prefill.
    """
    partial_row_ns = 4 * problem.head_size / bytes_per_ns(problem)
    # In the decode kernel, up to about four splits share a merge that has several tasks.
    merge_tasks = tiling.rows // 8 * max(problem.head_size // (16 * tiling.warps), 1)
    mergers = min(merge_tasks, 4) if alone else 1
    step_ns = tiling.warps * tiling.stage_bytes(problem) // bytes_per_ns(problem)
    if problem.compact and not alone:  # The few SMs beside a prefill are bound by their arithmetic.
        eight_warps_ns = 430 + tiling.keys * (7 + problem.head_size // 6)
        step_ns = max(step_ns, eight_warps_ns * (tiling.warps + 4) // 12)
    return Costs(
        decode_step_cost=step_ns,
        # In a step of decodes alone, other SMs take up part of the memory while one changes tiles.
        decode_tile_cost=2000 if alone else 3600,
        decode_merge_cost=1200,
        decode_split_cost=round(tiling.rows * partial_row_ns / mergers / 2),
    )
