"""The planner's CUDA source, run on the CPU: every visible key of every row is visited once."""

import heapq
import random
from collections import defaultdict

import pytest
import torch

from attn_backend.kernels.cuda import planner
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


def whole_tiles(plan):
    """(tile, KV heads, keys per step) of each work tile, once its splits are seen to cover it."""
    arguments, slots = plan.arguments, []
    for path in ("decode", "prefill"):
        by_tile = defaultdict(list)
        for item in getattr(plan, path):
            by_tile[item.whole].append(item)
        for tile, items in by_tile.items():
            step_keys, key = arguments[f"{path}_keys"] << tile.team_shift, tile.first_key
            for index, item in enumerate(items):
                assert item.tile.steps > 0, "a split is empty"
                assert item.tile == tile._replace(first_key=key, steps=item.tile.steps)
                assert item[3:] == (items[0].first_slot, len(items), index)
                key += item.tile.steps * step_keys
                slots += [item.first_slot + index] * (item.splits > 1)
            assert key == tile.first_key + tile.steps * step_keys
            assert len(items) <= arguments["max_splits"]
            shift = arguments["decode_warp_shift"] - tile.team_shift if path == "decode" else 0
            yield tile, 1 << shift, step_keys
    assert len(set(slots)) == len(slots), "two splits share a slot"
    assert set(slots) <= set(range(planner.slots(arguments["blocks"])))
    for tile in plan.queue:
        yield tile, 1, arguments["prefill_keys"]


@pytest.mark.parametrize("seed", range(120))
def test_each_row_is_in_one_tile_that_spans_its_keys(seed):
    problem, lengths, options = draw(seed)
    plan = host_planner.plan(problem, lengths, **options)
    owners = [(r, row) for r, (queries, _) in enumerate(lengths) for row in range(queries)]
    left, right = problem.window

    covered = []
    for tile, heads, step_keys in whole_tiles(plan):
        for token in range(tile.first_token, tile.first_token + tile.tokens):
            request, row = owners[token]
            queries, keys = lengths[request]
            diagonal = keys - queries + row
            assert (tile.request, tile.origin, tile.key_end) == (request, request, keys)
            assert tile.diagonal + token - tile.first_token == diagonal
            begin = 0 if left < 0 else max(diagonal - left, 0)
            end = keys if right < 0 else min(diagonal + right + 1, keys)
            if begin < end:
                assert tile.first_key <= begin and tile.key_begin <= begin
                assert end <= tile.first_key + tile.steps * step_keys
            covered += [(token, tile.kv_head + head) for head in range(heads)]
    heads = range(problem.kv_heads)
    assert sorted(covered) == [(token, head) for token in range(len(owners)) for head in heads]


def loads(plan):
    """Each rank's modelled time, with the whole tiles going to whichever is free first."""
    costs = plan.arguments
    ranks = [0] * costs["blocks"]
    for path in ("decode", "prefill"):
        for item in getattr(plan, path):
            ranks[item.rank] += item.tile.steps * costs[f"{path}_step_cost"]
            ranks[item.rank] += costs[f"{path}_tile_cost"]
    heapq.heapify(ranks)
    for tile in plan.queue:
        cost = tile.steps * costs["prefill_step_cost"] + costs["prefill_tile_cost"]
        heapq.heapreplace(ranks, ranks[0] + cost)
    return ranks


@pytest.mark.parametrize(
    ("kv_heads", "lengths"),
    [
        (8, [(1, 90_000), *[(1, 700)] * 50]),
        (8, [(1900, 30_000)]),
        (1, [(7000, 7000)]),
        (8, [(60, 20_000), (300, 300)]),
        (8, [*[(1, 2500)] * 80, (900, 5000)]),
    ],
    ids=["skewed decode", "uneven waves", "few tiles", "one long request", "mixed"],
)
def test_no_block_runs_long_after_the_others(kv_heads, lengths):
    ranks = loads(host_planner.plan(problem_of(kv_heads), lengths))
    assert max(ranks) <= 1.2 * sum(ranks) / len(ranks)


def test_equal_requests_that_nearly_fill_the_card_are_not_split():
    plan = host_planner.plan(problem_of(), [(1, 3000)] * 60)
    assert {item.splits for item in plan.decode} == {1}
    assert len({item.rank for item in plan.decode}) == 120


def test_batch_invariance_splits_nothing_and_keeps_tiles_at_absolute_keys():
    problem = problem_of(window=(500, 0), batch_invariant=True)
    plan = host_planner.plan(problem, [(1, 50_001), (70, 3333)])
    assert plan.queue and not plan.decode and not plan.prefill
    assert {tile.first_key % plan.arguments["prefill_keys"] for tile in plan.queue} == {0}
