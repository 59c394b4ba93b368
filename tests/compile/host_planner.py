"""Run the planner's own CUDA source on the CPU, and read its plan back."""

import ctypes
import subprocess
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from attn_backend.jit.source import CSRC
from attn_backend.jit.structs import layout
from attn_backend.kernels.hopper import planner, variants
from attn_backend.kernels.hopper.tuning import tune
from attn_backend.spec import Batch, Limits

GUARD_BYTES = 64
MAIN = f"""
#include "host_block.h"
#include "plan.cu"
static_assert(sizeof(Unit) == {planner.UNIT_BYTES} && sizeof(Share) == {planner.SHARE_BYTES});
static_assert(sizeof(Queue) == {planner.QUEUE_BYTES} && kGroupKeys == {planner.GROUP_KEYS});
static_assert(kPlanThreads == {variants.PLANNER_THREADS});
static_assert(sizeof(PlanParams) == {layout("plan/params.cuh", "PlanParams").size});
extern "C" void plan(PlanParams* p) {{
  host::launch(kPlanThreads, [&] {{ attn_backend_plan(*p); }});
}}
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


def build(folder):
    library = folder / "planner.so"
    includes = [f"-I{Path(__file__).parent}", f"-I{CSRC}"]
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", *includes, "-xc++", "-", "-o"]
    subprocess.run([*command, library], input=MAIN, text=True, check=True)
    return ctypes.CDLL(str(library))


def plan(library, problem, lengths, *, blocks=132, splits=0):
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
    fixed = planner.fixed_arguments(problem, limits, tune(problem, limits), blocks)
    buffers = {
        name: torch.full(((size + GUARD_BYTES) // 4,), -7, dtype=torch.int32)
        for name, size in planner.buffer_sizes(limits, fixed).items()
    }
    addresses = {name: buffer.data_ptr() for name, buffer in buffers.items()}
    arguments = fixed | addresses | planner.batch_arguments(batch, problem)
    library.plan(layout("plan/params.cuh", "PlanParams").pack(arguments))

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
