"""Run the planner in the emulator, and read its plan back."""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch

from attn_backend.jit.structs import layout
from attn_backend.kernels.cuda import planner
from attn_backend.kernels.cuda.sources import PLANNER_THREADS, planner_source
from attn_backend.kernels.hopper.variants import attention_variant
from attn_backend.spec import Batch, Limits
from tests.emulator import Program

GUARD_BYTES = 64
PLANNER = f"""
#include "plan.cu"
static_assert(sizeof(Unit) == {planner.UNIT_BYTES} && sizeof(Share) == {planner.SHARE_BYTES});
static_assert(sizeof(Queue) == {planner.QUEUE_BYTES} && kGroupKeys == {planner.GROUP_KEYS});
static_assert(kPlanThreads == {PLANNER_THREADS});
"""


class Unit(NamedTuple):
    request: int
    kv_head: int
    first_token: int
    tokens: int
    live_tokens: int
    diagonal: int
    key_begin: int
    key_end: int
    key_base: int
    first_key: int
    steps: int
    team_shift: int


class Piece(NamedTuple):
    unit: Unit
    steps: range
    seat: int
    first_seat: int
    pieces: int


class HostPlan(NamedTuple):
    arguments: dict
    decode: list[Piece]
    prefill: list[Piece]
    queue: list[Unit]
    dealt: int
    first_prefill_seat: int


@cache
def _program():
    source = planner_source(90)
    return Program(PLANNER, source.symbol, source.config)


def plan(problem, lengths, *, blocks=132, splits=0):
    """`lengths` are (queries, keys) of each request."""
    queries = [count for count, _ in lengths]
    limits = Limits(
        requests=len(lengths),
        tokens=max(sum(queries), 1),
        query_len=max(*queries, 1),
        splits=splits,
    )
    batch = Batch(
        requests=len(lengths),
        cu_seqlens_q=torch.tensor([0, *accumulate(queries)], dtype=torch.int32),
        seqused_k=torch.tensor([keys for _, keys in lengths], dtype=torch.int32),
        padded_keys=2**28,
    )
    fixed = planner.fixed_arguments(problem, limits, attention_variant(problem, limits), blocks)
    buffers = {
        name: torch.full(((size + GUARD_BYTES) // 4,), -7, dtype=torch.int32)
        for name, size in planner.buffer_sizes(limits, fixed).items()
    }
    addresses = {name: buffer.data_ptr() for name, buffer in buffers.items()}
    arguments = fixed | addresses | planner.batch_arguments(batch, problem)
    memory = [x.untyped_storage() for x in (*buffers.values(), batch.cu_seqlens_q, batch.seqused_k)]
    parameters = layout("plan/params.cuh", "PlanParams").pack(arguments)
    _program().launch(1, PLANNER_THREADS, parameters, memory, seed=sum(queries))

    words = {}
    for name, buffer in buffers.items():
        assert (buffer[-GUARD_BYTES // 4 :] == -7).all(), f"the planner wrote past {name}"
        words[name] = buffer[: -GUARD_BYTES // 4].tolist()
    decode = _pieces(words["decode_shares"], _units(words["decode_units"]))
    if not fixed["prefill_tokens"]:
        return HostPlan(arguments, decode, [], [], 0, blocks)
    units = _units(words["prefill_units"])
    first, count, dealt, first_seat = words["queue"]
    cut = _pieces(words["prefill_shares"], units)
    return HostPlan(arguments, decode, cut, units[first : first + count], dealt, first_seat)


def _records(words, size):
    return [words[i : i + size // 4] for i in range(0, len(words), size // 4)]


def _units(words):
    return [Unit(*record) for record in _records(words, planner.UNIT_BYTES)]


def _pieces(words, units):
    shares = _records(words, planner.SHARE_BYTES)
    assert sorted(share[16] for share in shares) == list(range(len(shares))), "seats are lost"
    pieces = []
    for *copy, first, count, first_step, end_step, seat, head_seat, head_pieces, tail in shares:
        for index in range(count):
            unit = Unit(*copy) if index == 0 else units[first + index]
            begin = first_step if index == 0 else 0
            end = end_step if index == count - 1 else unit.steps
            split = (head_seat, head_pieces) if begin else (seat, tail if end < unit.steps else 1)
            pieces.append(Piece(unit, range(begin, end), seat, *split))
    return sorted(pieces, key=lambda piece: piece.seat)
