"""Run the planner in the emulator, and read its plan back."""

from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch

from attn_backend.jit.structs import layout
from attn_backend.kernels.cuda import planner, sharing
from attn_backend.kernels.cuda.sm90 import HopperFamily
from attn_backend.kernels.cuda.variant import PLANNER_THREADS, planner_source
from attn_backend.kernels.sharing import MOST_NODES
from attn_backend.spec import Batch, Limits
from tests.cards import CARDS
from tests.emulator import Program

GUARD_BYTES = 64
PLANNER = f"""
#include "kernels/planner.cu"
static_assert(sizeof(WorkTile) == {planner.TILE_BYTES} && kRunKeys == {planner.RUN_KEYS});
static_assert(sizeof(StreamKRange) == {planner.RANGE_BYTES});
static_assert(sizeof(TileQueue) == {planner.QUEUE_BYTES} && kPlanThreads == {PLANNER_THREADS});
static_assert(kMostSharedNodes == {MOST_NODES});
static_assert(sizeof(SharingPlan) == {sharing.PLAN_BYTES});
static_assert(sizeof(PartOwner) == {sharing.OWNER_BYTES});
static_assert(sizeof(TokenParts) == {sharing.TOKEN_PARTS_BYTES});
static_assert(sizeof(PartSplits) == {sharing.SPLITS_BYTES});
static_assert(sizeof(PrefixMergeCounters) == 4 * {sharing.COUNTERS});
"""


class WorkTile(NamedTuple):
    request: int
    kv_head: int
    first_token: int
    tokens: int
    live_tokens: int
    diagonal: int
    key_begin: int
    key_end: int
    origin: int
    first_key: int
    steps: int
    team_shift: int


class WorkItem(NamedTuple):
    whole: WorkTile
    tile: WorkTile
    """With this split's keys."""
    rank: int
    first_slot: int
    splits: int
    index: int


class HostPlan(NamedTuple):
    arguments: dict
    decode: list[WorkItem]
    prefill: list[WorkItem]
    queue: list[WorkTile]
    assigned: int
    first_prefill_rank: int


@cache
def _program():
    source = planner_source(90)
    return Program(PLANNER, source.symbol, source.config)


def plan(problem, lengths, *, blocks=132, **bounds):
    """`lengths` are (queries, keys) of each request. `bounds` replace fields of their `Limits`."""
    lengths = [request[:2] for request in lengths]
    queries = [count for count, _ in lengths]
    tight = Limits(requests=len(lengths), tokens=max(sum(queries), 1), query_len=max(*queries, 1))
    limits = replace(tight, **bounds)
    batch = Batch(
        requests=len(lengths),
        cu_seqlens_q=torch.tensor([0, *accumulate(queries)], dtype=torch.int32),
        seqused_k=torch.tensor([keys for _, keys in lengths], dtype=torch.int32),
        padded_keys=2**28,
    )
    variant = HopperFamily().variant(CARDS["sm_90"], problem, limits)
    fixed = planner.fixed_arguments(problem, limits, variant, blocks)
    buffers = {
        name: torch.full(((size + GUARD_BYTES) // 4,), -7, dtype=torch.int32)
        for name, size in planner.buffer_sizes(limits, fixed).items()
    }
    addresses = {name: buffer.data_ptr() for name, buffer in buffers.items()}
    arguments = fixed | addresses | planner.batch_arguments(batch, problem)
    arguments |= planner.cost_arguments(problem, variant)
    memory = [x.untyped_storage() for x in (*buffers.values(), batch.cu_seqlens_q, batch.seqused_k)]
    parameters = layout("schedule/planner/params.cuh", "PlanParams").pack(arguments)
    _program().launch(1, PLANNER_THREADS, parameters, memory, seed=sum(queries))

    words = {}
    for name, buffer in buffers.items():
        assert (buffer[-GUARD_BYTES // 4 :] == -7).all(), f"the planner wrote past {name}"
        words[name] = buffer[: -GUARD_BYTES // 4].tolist()
    decode = _items(words["decode_ranges"], _tiles(words["decode_tiles"]))
    if not fixed["prefill_tokens"]:
        return HostPlan(arguments, decode, [], [], 0, blocks)
    tiles = _tiles(words["prefill_tiles"])
    first, count, assigned, first_rank = words["queue"]
    split = _items(words["prefill_ranges"], tiles)
    return HostPlan(arguments, decode, split, tiles[first : first + count], assigned, first_rank)


def _records(words, size):
    return [words[i : i + size // 4] for i in range(0, len(words), size // 4)]


def _tiles(words):
    return [WorkTile(*record) for record in _records(words, planner.TILE_BYTES)]


def _items(words, tiles):
    ranges = sorted(_records(words, planner.RANGE_BYTES), key=lambda record: record[2])
    assert [record[2] for record in ranges] == list(range(len(ranges))), "ranks are lost"
    items = []
    for first, count, rank, _, *ends in ranges:
        for index, whole in enumerate(tiles[first : first + count]):
            if 0 < index < count - 1:
                items.append(WorkItem(whole, whole, rank, 0, 1, 0))
            else:
                end = ends[16:] if index else ends
                items.append(WorkItem(whole, WorkTile(*end[:12]), rank, *end[12:15]))
    return items
