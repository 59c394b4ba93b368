"""What the planner's kernel needs: the sizes of its buffers, and its arguments."""

from __future__ import annotations

import itertools
import math
from dataclasses import asdict

from attn_backend.kernels.cuda import sharing
from attn_backend.kernels.cuda.arguments import address
from attn_backend.kernels.cuda.latent import has_latent_sizes
from attn_backend.kernels.cuda.variant import ARRIVALS_PER_SLOT, PLANNER_THREADS, Variant
from attn_backend.spec import MAX_KEYS, UNBOUNDED, Batch, Limits, Problem

# These mirror `csrc/schedule/work.cuh`; a test holds them equal.
RUN_KEYS = 16
TILE_BYTES = 48
RANGE_BYTES = 144
QUEUE_BYTES = 16

COUNTERS_BEFORE_ARRIVALS = 1 + sharing.COUNTERS  # the tile counter, and the prefix merge's
MOST_BLOCKS = PLANNER_THREADS - 1  # a thread finds each boundary between stream-K ranges
_MOST_SPLITS = 255  # the merge counts arrivals in a byte


def slots(blocks: int) -> int:
    """For partial results. Only the two ends of a block's range can be KV splits."""
    return 2 * blocks


def fixed_arguments(
    problem: Problem, limits: Limits, variant: Variant, blocks: int
) -> dict[str, int]:
    """The members of `PlanParams` that depend neither on the batch nor on an address."""
    tiles = variant.tiles
    invariant = problem.batch_invariant
    decode_tokens = 0 if invariant else tiles.decode_rows // problem.group_size
    prefill_tokens = tiles.prefill_rows // problem.group_size
    left, right = problem.reach
    planned = {
        **{name: math.ceil(ns / _unit_ns(variant)) for name, ns in asdict(variant.costs).items()},
        "window_left": left,
        "window_right": right,
        "kv_heads": problem.kv_heads,
        "heads_share_keys": has_latent_sizes(problem),
        "group_size": problem.group_size,
        "blocks": blocks,
        "rank_stride": _rank_stride(blocks),
        "max_splits": 1 if invariant else min(limits.splits or blocks + 1, _MOST_SPLITS),
        "capacity": limits.requests + limits.tokens // (prefill_tokens or decode_tokens),
        "page_size": problem.page_size or 0,
        "writes_cache": False,
        "counter_count": COUNTERS_BEFORE_ARRIVALS + slots(blocks) * ARRIVALS_PER_SLOT,
        "decode_tokens": decode_tokens,
        "decode_keys": tiles.decode_keys,
        "decode_warp_shift": tiles.decode_warps.bit_length() - 1,
        "prefill_tokens": prefill_tokens,
        "prefill_keys": tiles.prefill_keys,
        "prefill_alignment": tiles.prefill_keys if invariant else RUN_KEYS,
    }
    return planned | sharing.fixed_arguments(problem, limits, variant, planned)


def cost_arguments(problem: Problem, variant: Variant) -> dict[str, float]:
    """The rest of those members, which are fractions."""
    return sharing.cost_arguments(problem, variant, _unit_ns(variant))


def buffer_sizes(limits: Limits, fixed: dict[str, int]) -> dict[str, int]:
    """In bytes, by the member of `PlanParams` that points to each."""
    work_tiles = fixed["capacity"] * fixed["kv_heads"]
    return {
        "first_query_tile": 4 * limits.requests,
        "query_tiles": TILE_BYTES * fixed["capacity"],
        "starts": 8 * (work_tiles + 1),
        "decode_tiles": TILE_BYTES * work_tiles,
        "prefill_tiles": TILE_BYTES * work_tiles if fixed["prefill_tokens"] else 0,
        "decode_ranges": RANGE_BYTES * fixed["blocks"],
        "prefill_ranges": RANGE_BYTES * fixed["blocks"],
        "queue": QUEUE_BYTES,
        "counters": 4 * fixed["counter_count"],
        "contended_tokens": 4 * (1 + limits.requests * fixed["decode_tokens"]),
        **sharing.buffer_sizes(limits, fixed),
    }


def batch_arguments(batch: Batch, problem: Problem) -> dict[str, int]:
    # No request reaches past its row of the table, whatever its length claims.
    table = batch.block_table
    keys = batch.padded_keys if table is None else table.shape[1] * (problem.page_size or 0)
    if batch.indices is not None:
        table = batch.indices
    return {
        "requests": batch.requests,
        "block_table": address(table),
        "table_stride": 0 if table is None else table.stride(0),
        "cu_seqlens_q": address(batch.cu_seqlens_q),
        "cu_seqlens_k": address(batch.cu_seqlens_k),
        "seqused_q": address(batch.seqused_q),
        "seqused_k": address(batch.seqused_k),
        "leftpad_k": address(batch.leftpad_k),
        "padded_queries": batch.padded_queries,
        "padded_keys": min(keys, UNBOUNDED),
    }


def _unit_ns(variant: Variant) -> float:
    """Of the planner's costs. The longest request's must fit 31 bits with room to spare."""
    costs, tiles = variant.costs, variant.tiles
    per_key = max(
        costs.decode_step_cost / tiles.decode_keys,
        costs.prefill_step_cost / max(tiles.prefill_keys, 1),
    )
    return max(per_key * MAX_KEYS / 2**30, 1)


def _rank_stride(blocks: int) -> int:
    """Near the golden section, which spreads any run of ranks evenly, and reaching every block."""
    return next(n for n in itertools.count(int(0.375 * blocks)) if math.gcd(n, blocks) == 1)
