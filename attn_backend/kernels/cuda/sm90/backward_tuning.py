"""The kernels of `csrc/kernels/sm90/backward/` that a problem takes, and their tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from attn_backend.jit.source import Source, config_header
from attn_backend.kernels.cuda.sm90.prefill_tuning import OUTPUT_SLAB_BYTES
from attn_backend.kernels.cuda.sm90.target import TARGET, wgmma_widths
from attn_backend.spec import Limits, Problem

HELD_ROWS = 128
ROW_THREADS = 256
SINK_THREADS = 1024
LARGEST_HEAD = 128
LEAST_UNORDERED_KEYS = 2048  # that a query sees
_CONTROL_BYTES = 6 * 1024  # the work ring, the mbarriers and the statistics
_SLABS_BYTES = 8 * OUTPUT_SLAB_BYTES


@dataclass(frozen=True)
class Tiling:
    step: int
    """Tokens of a passing tile. With keys held, registers allow 8,192 of its values."""
    held_stages: int
    passing_stages: int


# By the tiles' columns.
_QUERIES_HELD = {64: Tiling(128, 2, 3), 128: Tiling(128, 1, 2)}
_KEYS_HELD = {64: Tiling(128, 2, 3), 128: Tiling(64, 1, 3)}
_KEYS_HELD_UNORDERED = _KEYS_HELD | {64: Tiling(128, 1, 3)}  # Two stages of dS need the room.


class Launch(NamedTuple):
    source: Source
    threads: int
    shared_bytes: int


def columns(problem: Problem) -> int:
    """Of the tiles. A smaller head is filled out with zeros as it is loaded."""
    return 64 if max(problem.head_size, problem.value_size) <= 64 else LARGEST_HEAD


def unordered_pays(problem: Problem, limits: Limits, k: torch.Tensor) -> bool:
    """Unordered sums spare two products of seven, but take two more passes over q's gradient."""
    left, right = problem.reach
    keys = min(limits.key_len or k.shape[-3], k.shape[-3], left + right + 1)
    return keys >= LEAST_UNORDERED_KEYS


def launches(problem: Problem, deterministic: bool) -> dict[str, Launch]:
    """In their order."""
    width = columns(problem)
    for_queries = _QUERIES_HELD[width]
    for_keys = (_KEYS_HELD if deterministic else _KEYS_HELD_UNORDERED)[width]
    common: dict[str, str | int] = {
        "isa": TARGET.isa,
        "output": "bf16",
        "shares": False,
        "head_size": int(problem.head_size),
        "value_size": int(problem.value_size),
        "columns": width,
        "softcap": bool(problem.softcap),
        "key_step": for_queries.step,
        "query_step": for_keys.step,
    }

    def gradients(tiling: Tiling, holds_keys: bool) -> Launch:
        rows = tiling.held_stages * HELD_ROWS + tiling.passing_stages * tiling.step
        logit_bytes = 0 if deterministic else 2 * 2 * HELD_ROWS * tiling.step
        shared_bytes = _CONTROL_BYTES + 4 * rows * width + logit_bytes + _SLABS_BYTES
        config = config_header(
            **common,
            holds_keys=holds_keys,
            sums_queries=not deterministic,
            held_stages=tiling.held_stages,
            passing_stages=tiling.passing_stages,
            control_bytes=_CONTROL_BYTES,
            shared_bytes=shared_bytes,
        )
        sizes = (problem.head_size, problem.value_size)
        config += wgmma_widths({64, tiling.step, *(size + -size % 16 for size in sizes)})
        return Launch(Source("sm90/backward/gradients", config), 384, shared_bytes)

    config = config_header(**common)
    chosen = {
        "rows": Launch(Source("sm90/backward/rows", config), ROW_THREADS, 0),
        "sinks": Launch(Source("sm90/backward/sinks", config), SINK_THREADS, 0),
        "keys": gradients(for_keys, holds_keys=True),
    }
    if deterministic:
        return chosen | {"queries": gradients(for_queries, holds_keys=False)}
    finish = Launch(Source("sm90/backward/finish", config), ROW_THREADS, _SLABS_BYTES)
    return chosen | {"finish": finish}
