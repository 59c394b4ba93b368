"""Every size that the family chooses, from the card, the problem and the limits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from attn_backend.kernels.triton.kv import finder_for
from attn_backend.spec import MAX_TOKENS, Card, Limits, Problem

_LEAST_SIDE = 16  # of a matrix product
_DECODE_ROWS = 32
_KIB = 1024
_CAPPED_ACCUMULATORS = 4096  # the most of a tile whose threads keep to 128 registers


@dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int
    """Of a tile. A row is one query head of one token, and a tile's rows share a KV head."""
    keys: int
    """Keys in one step of the main loop."""
    head_columns: int
    """Columns of q that stay on the chip. The rest of a larger head is read again at each step."""
    value_columns: int
    warps: int
    stages: int
    registers: int | None
    """A cap for each thread, on NVIDIA cards."""
    blocks: int
    """How many blocks fill the card."""
    least_split_keys: int
    """Below this, a KV split's partial result costs more than the split saves."""
    gathered_rows: int = 0
    """Of a tile that gathers several requests' tokens on a shared prefix; 0 if there is none."""


def power_of_two(size: int) -> int:
    """The least power of two that holds `size` and that a matrix product accepts."""
    return max(1 << (size - 1).bit_length(), _LEAST_SIDE)


def product_dtype(card: Card, problem: Problem) -> torch.dtype:
    """What both matrix products multiply. Their sums are always float32."""
    if card.vendor == "nvidia" and card.capability < (8, 0):
        return torch.float32  # Triton uses no tensor cores there.
    return torch.float16 if problem.q_dtype.itemsize == 1 else problem.q_dtype


def tune(card: Card, problem: Problem, limits: Limits) -> Tiling:
    itemsize = product_dtype(card, problem).itemsize
    scalar = itemsize == 4  # Such products are unrolled multiply-adds, so their tiles are small.
    nvidia, roomy = card.vendor == "nvidia", card.shared_bytes >= 160 * _KIB
    holds_large_heads = nvidia and problem.aligned and not scalar
    most_columns = 64 if scalar else 512 if holds_large_heads else 256
    head_columns = min(power_of_two(problem.head_size), most_columns)
    value_columns = power_of_two(problem.value_size)
    width = max(head_columns, value_columns, 64)
    large_head = width > 256
    size_factor = 2 if large_head and holds_large_heads and roomy else 1

    # The output's accumulator bounds the rows.
    rows = min(2048 // width, 32) if scalar else min(size_factor * 16384 // width, 128)
    if not problem.aligned:
        rows //= 2  # Each element then has an address and a load of its own.
    wanted = (limits.query_len or limits.tokens) * problem.group_size
    if wanted <= _DECODE_ROWS and not problem.batch_invariant:
        rows = min(rows, power_of_two(wanted))
    rows = max(rows, _LEAST_SIDE)
    small = rows <= _DECODE_ROWS

    # The size of one step's K, or of its V. Small steps leave room for several blocks on an SM.
    step_bytes = size_factor * 16 * _KIB if roomy and not small else 8 * _KIB
    keys = min(step_bytes // (width * itemsize), 64) // (1 if problem.aligned else 2)
    if scalar or (large_head and not holds_large_heads):
        stages = 1
    elif nvidia:
        # Triton shares the stages between the key source's lookups and the loads that need them.
        steps_ahead = 2 if small and not large_head else 1
        stages = 1 + steps_ahead * (1 + finder_for(problem.key_source).lookups)
    else:
        stages = 2
    capped = nvidia and small and not scalar and rows * width <= _CAPPED_ACCUMULATORS
    return Tiling(
        rows=rows,
        keys=max(keys, _LEAST_SIDE),
        head_columns=head_columns,
        value_columns=value_columns,
        warps=8
        if nvidia and (rows == 128 or (large_head and (scalar or rows > _LEAST_SIDE)))
        else 4,
        registers=128 if capped else None,
        stages=stages,
        blocks=card.multiprocessors * (4 if small else 2),
        least_split_keys=128 if small else 512,
    )


def with_gathered_tiles(card: Card, problem: Problem, tiling: Tiling) -> Tiling:
    """For a plan that shares prefixes. It is unchanged if no tile can hold two tokens."""
    tallest = tune(card, problem, Limits(requests=1, tokens=MAX_TOKENS))
    rows = min(tallest.rows * tiling.warps // tallest.warps, 64)
    if tiling.registers is not None:
        # A taller tile would spill, and a higher cap would slow the steps that share nothing.
        rows = min(rows, _CAPPED_ACCUMULATORS // max(tiling.head_columns, tiling.value_columns))
    rows = max(rows, tiling.rows)
    if problem.group_size > min(rows // 2, tiling.rows):
        return tiling
    return replace(tiling, gathered_rows=rows)
