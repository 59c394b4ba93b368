"""Requests that name the same pages get the results that they would get alone."""

import random
from dataclasses import replace

import pytest
import torch

from attn_backend import Plan, attention
from attn_backend.call import resolve
from attn_backend.kernels.cards import describe
from attn_backend.keywords import read_keywords
from attn_backend.spec import FP8, Operands
from attn_backend.verify.case import Case
from tests.targets import TARGETS, TRITON, assert_right, assert_same_bits, emulated, interpreted, on

BF16, FP16 = torch.bfloat16, torch.float16
PAGE = 16
MLA = {"head_size": 576, "value_size": 512, "latent": True, "kv_heads": 1, "group_size": 16}
QUICK = [emulated("hopper", "sm_90"), emulated("ampere", "sm_80")]
EVERY = [target for target in TARGETS if replace(target, on_request=False) not in QUICK]
INTERPRETED = interpreted("sm_80", step_keys=256)
on_quick = on([*QUICK, *EVERY, replace(INTERPRETED, on_request=True)])
on_all = on([*TARGETS, interpreted("sm_90", step_keys=256, on_request=True)])


def tree(target, levels, own=40, queries=(1,), **fields):
    """`levels` are (children, keys) from the root down. Requests are the leaves, shuffled.

    More blocks take longer prefixes to pay for, and a card has the most.
    """
    blocks = describe(target.device).multiprocessors if target.emulated_as else 0
    stretch, rng = 16 if target.on_gpu else 3 if blocks >= 20 else 1, random.Random(0)
    if target.family == "pascal" and 2 < levels[-1][0] < 20:
        levels = [*levels[:-1], (4 * levels[-1][0], 0)]  # Only a full tile of rows pays there.
    leaves = 1
    for children, _ in levels:
        leaves *= children
    order = rng.sample(range(leaves), leaves)
    shared, size, keys = [], leaves, 0
    for children, length in levels[:-1]:
        size, keys = size // children, keys + stretch * length
        shared += [(order[i], order[i - i % size], keys // PAGE) for i in range(leaves)]
    counts = [queries[i % len(queries)] for i in range(leaves)]
    lengths = tuple((count, keys + count + rng.randrange(own)) for count in counts)
    return Case(lengths=lengths, shared=tuple(shared), page_size=PAGE, **fields)


def planned(target, inputs):
    """A plan of `inputs`, and what its `run` takes."""
    case, tensors = inputs.case, dict(inputs.tensors)
    q, k, v = (tensors.pop(name) for name in "qkv")
    longest = max(inputs.rows) if case.bounded else None
    options = {"max_seqlen_q": longest, "num_splits": case.num_splits, "share_prefixes": True}
    call = resolve(Operands(q, k, v, inputs.out), read_keywords(q, k, v, **tensors, **options))
    plan = Plan(call.problem, call.limits, target.device, kernel=target.family)
    plan.update(call.batch)
    return plan, call


def check(target, case, *, shares=True):
    __tracebackhide__ = True
    target.check(case)
    plan, _ = planned(target, target.build(case))
    assert (plan.saved_keys() > 0) == (shares and target.family != "torch")


ONE_PREFIX = [(1, 512), (12, 0)]
TWO_LEVELS = [(1, 256), (2, 384), (9, 0)]
FOUR_LEVELS = [(1, 256), (2, 256), (2, 256), (1, 256), (7, 0)]


@on_quick
@pytest.mark.parametrize(
    "levels", [ONE_PREFIX, TWO_LEVELS, FOUR_LEVELS, [(3, 400), (8, 0)], [(1, 160), (70, 0)]]
)
def test_trees_of_prefixes(target, levels):
    check(target, tree(target, levels, sinks=BF16, scale="request"))


@on_all
@pytest.mark.parametrize(
    "fields",
    [
        {"q_dtype": FP8, "descales": "request", "sinks": torch.float32},
        {"q_dtype": FP8, "head_size": 128, "group_size": 5, "descales": "head"},
        {"kv_dtype": FP8, "head_size": 128, "descales": "request", "scale": "request"},
        {"q_dtype": FP16, "head_size": 80, "softcap": 20.0, "scale": "request", "group_size": 1},
        {"head_size": 256, "out_dtype": torch.float32, "logits": "sharp", "kv_heads": 1},
        {"queries": (4, 2, 1), "group_size": 8, "sinks": BF16},
        {"queries": (3,), "causal": False},
        {"queries": (1, 1, 1, 1, 1, 3, 1, 200, 0), "bounded": False, "sinks": BF16},
        {"queries": (1, 1, 1, 1, 1, 3, 1, 1, 1, 1, 1, 200), "bounded": False, "q_dtype": FP8},
        {"num_splits": 2},
        {"logits": "huge"},
    ],
    ids=str,
)
def test_every_feature_holds(target, fields):
    # Without tensor cores a verification is bound by its products, which sharing does not spare.
    shares = target.family != "pascal" or fields.get("queries", (1,))[0] == 1
    check(target, tree(target, [(1, 512), (2, 768), (9, 0)], **fields), shares=shares)


@on_all
@pytest.mark.parametrize(("q_dtype", "kv_dtype"), [(BF16, BF16), (BF16, FP8), (FP8, FP8)], ids=str)
def test_a_latent_cache(target, q_dtype, kv_dtype):
    if target.family not in ("hopper", "triton", "torch"):
        pytest.skip("the family does not take heads of 576")
    shape = MLA | {"q_dtype": q_dtype, "kv_dtype": kv_dtype}
    check(target, tree(target, [(2, 1024), (8, 0)], scale="request", **shape))


@on_all
@pytest.mark.parametrize("fields", [{"window": (300, 0)}, {"num_splits": 1}], ids=str)
def test_what_rules_sharing_out(target, fields):
    check(target, tree(target, ONE_PREFIX, **fields), shares=False)


@on_quick
def test_two_requests_are_not_worth_a_tile(target):
    check(target, tree(target, [(6, 256), (2, 0)]), shares=False)


@on_quick
def test_a_page_that_differs_inside_a_prefix_is_not_shared(target):
    """Two requests can hold different copies of an early page, and the same later ones."""
    inputs = target.build(tree(target, ONE_PREFIX, sinks=BF16, scale="request"))
    table = inputs.tensors["block_table"]
    for request, column in ((0, 0), (3, 1), (5, 17), (6, 31), (11, 17)):
        table[request, column] = table[1, column - 1 if column else 2]
    assert_right(inputs, *inputs.attend(target.family))


@on_quick
@pytest.mark.parametrize("seed", range(6))
def test_random_tables(target, seed):
    rng, stretch = random.Random(seed), 16 if target.on_gpu else 1
    count = rng.choice([5, 20, 40])
    keys = [rng.choice([0, 1, 1, 1, 1, 1]) * rng.randrange(700 * stretch) for _ in range(count)]
    shared = [
        (request, rng.randrange(min(request, rng.choice([2, count]))), rng.randrange(44 * stretch))
        for request in range(1, count)
    ]
    lengths = tuple((rng.choice([0, 1, 1, 1, 2]), length) for length in keys)
    target.check(Case(lengths=lengths, shared=tuple(shared), seed=seed, sinks=BF16))


@on_quick
def test_a_plan_runs_again_and_passes_between_shared_and_unshared_steps(target):
    inputs = target.build(tree(target, TWO_LEVELS))
    plan, call = planned(target, inputs)
    q, k, v, out, _ = call.operands
    run = target.record(lambda: plan.run(q, k, v, call.scoring, out=out))
    table, shared_table = call.batch.block_table, call.batch.block_table.clone()
    rotated = shared_table.clone()
    for request, row in enumerate(rotated):  # No two requests then start alike.
        row[:32] = row[:32].roll(request)
    for step_table in (shared_table, rotated, shared_table):
        table.copy_(step_table)
        plan.update(call.batch)
        assert plan.saved_keys() == 0 or step_table is shared_table
        results = []
        for _ in range(3):
            out.fill_(torch.nan)
            run()
            results.append(out.clone())
        assert_right(inputs, results[0], None)
        assert_same_bits(results[2], results[0], "a later layer of the same step")


@on([INTERPRETED])
def test_a_sample_in_tritons_interpreter(target):
    fields = {"queries": (1, 2), "kv_heads": 1, "sinks": BF16, "scale": "request"}
    check(target, tree(target, [(1, 512), (2, 512), (5, 0)], **fields))


@on([TRITON, INTERPRETED])
def test_each_run_of_requests_that_tritons_planner_takes_shares_on_its_own(target):
    """Requests 256 on lie in the second run, and request 3 holds another copy of one page."""
    keys = 2**14 if target.on_gpu else 2**10
    members = [*range(4), *range(254, 260)]
    lengths = tuple((1, keys + 1 + i % 7) if i in members else (0, 0) for i in range(260))
    shared = tuple((i, 0, keys // PAGE) for i in members[1:])
    inputs = target.build(Case(lengths=lengths, shared=shared, page_size=PAGE, kv_heads=1))
    table = inputs.tensors["block_table"]
    table[3, 1] = table[3, 0]
    plan, call = planned(target, inputs)
    # Five requests of the first run read the prefix once, and so do four of the second.
    assert plan.saved_keys() == (4 + 3) * keys
    q, k, v, out, _ = call.operands
    plan.run(q, k, v, call.scoring, out=out)
    assert_right(inputs, out, None)


def test_sharing_needs_pages_and_is_not_batch_invariant():
    q = torch.zeros(1, 1, 1, 16)
    with pytest.raises(ValueError, match="use paged keys"):
        attention(q, q, q, share_prefixes=True)
    one = torch.ones(1, dtype=torch.int32)
    paged = {"cu_seqlens_q": torch.arange(2).int(), "block_table": 0 * one[None], "seqused_k": one}
    with pytest.raises(ValueError, match="choose one"):
        attention(q[0], q, q, **paged, share_prefixes=True, batch_invariant=True)
