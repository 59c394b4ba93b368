"""The planner's CUDA source, run on the CPU: every visible key of every row is visited once."""

import heapq
import random
from collections import defaultdict

import pytest
import torch

from attn_backend.spec import FP8, Problem
from tests.compile import host_planner
from tests.emulator import needs_emulator

pytestmark = needs_emulator


def problem_of(kv_heads=8, group=8, head_size=64, dtype=torch.bfloat16, window=(-1, 0), **more):
    return Problem(
        q_heads=kv_heads * group,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=head_size,
        q_dtype=dtype,
        kv_dtype=dtype,
        out_dtype=torch.bfloat16,
        window=window,
        **more,
    )


def draw(seed):
    rng = random.Random(seed)
    problem = problem_of(
        kv_heads=rng.choice([1, 2, 3, 8]),
        group=rng.choice([1, 4, 5, 8, 16, 64]),
        head_size=rng.choice([64, 128, 256]),
        dtype=rng.choice([torch.bfloat16, FP8]),
        window=rng.choice([(-1, 0), (-1, 0), (127, 0), (1000, 30), (-1, -1), (0, -1)]),
    )
    queries = rng.choice([[1], [0, 1, 2, 4], [1, 1, 1, 70, 600], [33, 300]])
    requests = rng.choice([1, 3, 20, 700 if max(queries) < 5 else 40])
    lengths = [
        (rng.choice(queries), rng.choice([0, 1, 1, 1, 1]) * int(rng.lognormvariate(7, 1.8)))
        for _ in range(requests)
    ]
    options = {"blocks": rng.choice([132, 132, 114, 16]), "splits": rng.choice([0, 0, 1, 2, 5])}
    return problem, lengths, options


def whole_units(plan):
    """(unit, KV heads, keys per step) of each unit, having checked that its pieces tile it."""
    arguments = plan.arguments
    for path in ("decode", "prefill"):
        by_unit = defaultdict(list)
        for piece in getattr(plan, path):
            by_unit[piece.unit].append(piece)
        for unit, pieces in by_unit.items():
            assert [step for piece in pieces for step in piece.steps] == list(range(unit.steps))
            for index, piece in enumerate(pieces):
                assert piece.steps, "a piece is empty"
                assert (piece.seat, piece.pieces) == (piece.first_seat + index, len(pieces))
            assert len(pieces) <= arguments["max_splits"]
            shift = arguments["decode_warp_shift"] - unit.team_shift if path == "decode" else 0
            yield unit, 1 << shift, arguments[f"{path}_keys"] << unit.team_shift
    for unit in plan.queue:
        yield unit, 1, arguments["prefill_keys"]


@pytest.mark.parametrize("seed", range(120))
def test_each_row_is_in_one_unit_that_spans_its_keys(seed):
    problem, lengths, options = draw(seed)
    plan = host_planner.plan(problem, lengths, **options)
    owners = [(r, row) for r, (queries, _) in enumerate(lengths) for row in range(queries)]
    left, right = problem.window

    covered = []
    for unit, heads, step_keys in whole_units(plan):
        for token in range(unit.first_token, unit.first_token + unit.tokens):
            request, row = owners[token]
            queries, keys = lengths[request]
            diagonal = keys - queries + row
            assert (unit.request, unit.key_end) == (request, keys)
            assert unit.diagonal + token - unit.first_token == diagonal
            begin = 0 if left < 0 else max(diagonal - left, 0)
            end = keys if right < 0 else min(diagonal + right + 1, keys)
            if begin < end:
                assert unit.first_key <= begin and unit.key_begin <= begin
                assert end <= unit.first_key + unit.steps * step_keys
            covered += [(token, unit.kv_head + head) for head in range(heads)]
    heads = range(problem.kv_heads)
    assert sorted(covered) == [(token, head) for token in range(len(owners)) for head in heads]
    # The two paths' cut pieces use the same scratch, by seat.
    assert not {piece.seat for piece in plan.decode} & {piece.seat for piece in plan.prefill}


def loads(plan):
    """Each seat's modelled time, with the whole units going to whichever is free first."""
    costs = plan.arguments
    seats = [0] * costs["blocks"]
    for path in ("decode", "prefill"):
        for piece in getattr(plan, path):
            seats[piece.seat] += len(piece.steps) * costs[f"{path}_step_cost"]
            seats[piece.seat] += costs[f"{path}_unit_cost"]
    heapq.heapify(seats)
    for unit in plan.queue:
        cost = unit.steps * costs["prefill_step_cost"] + costs["prefill_unit_cost"]
        heapq.heapreplace(seats, seats[0] + cost)
    return seats


@pytest.mark.parametrize(
    ("kv_heads", "lengths"),
    [
        (8, [(1, 90_000), *[(1, 700)] * 50]),
        (8, [(1900, 30_000)]),
        (1, [(7000, 7000)]),
        (8, [(60, 20_000), (300, 300)]),
        (8, [*[(1, 2500)] * 80, (900, 5000)]),
    ],
    ids=["skewed decode", "uneven waves", "few units", "one long request", "mixed"],
)
def test_no_block_runs_long_after_the_others(kv_heads, lengths):
    seats = loads(host_planner.plan(problem_of(kv_heads), lengths))
    assert max(seats) <= 1.2 * sum(seats) / len(seats)


def test_equal_requests_that_nearly_fill_the_card_are_not_cut():
    plan = host_planner.plan(problem_of(), [(1, 3000)] * 60)
    assert {piece.pieces for piece in plan.decode} == {1}
    assert len({piece.seat for piece in plan.decode}) == 120


def test_batch_invariance_cuts_nothing_and_keeps_tiles_at_absolute_keys():
    problem = problem_of(window=(500, 0), batch_invariant=True)
    plan = host_planner.plan(problem, [(1, 50_001), (70, 3333)])
    assert plan.queue and not plan.decode and not plan.prefill
    assert {unit.first_key % plan.arguments["prefill_keys"] for unit in plan.queue} == {0}
