"""The cache write and the output's quantisation, inside the attention launch."""

from dataclasses import replace

import pytest
import torch

from attn_backend import Plan, write_cache
from attn_backend.call import resolve
from attn_backend.keywords import read_keywords
from attn_backend.serving.writing_plan import WritingPlan
from attn_backend.spec import FP8, CacheWrite, Operands
from attn_backend.verify.case import Case
from tests.families.test_shared_prefixes import ONE_PREFIX, PAGE, tree
from tests.targets import TARGETS, TUNED, assert_same_bits, emulated, interpreted, on

BF16, FP16 = torch.bfloat16, torch.float16
HOPPER = emulated("hopper", "sm_90")
WRITERS = [target for target in TUNED if target.family in ("hopper", "ampere")]
on_writers = on([HOPPER, emulated("ampere", "sm_80", on_request=True), *WRITERS])
DECODES = ((1, 1), (1, 16), (1, 17), (0, 40), (1, 700), (1, 64), (1, 333))


def resolved(inputs):
    case, tensors = inputs.case, dict(inputs.tensors)
    q, k, v = (tensors.pop(name) for name in "qkv")
    longest = max(inputs.rows) if case.bounded else None
    options = {"max_seqlen_q": longest, "share_prefixes": bool(case.shared)}
    return resolve(Operands(q, k, v, inputs.out), read_keywords(q, k, v, **tensors, **options))


def new_tokens(call, lengths, dtype):
    """Fresh keys and values for the queries' own slots."""
    q, k, v, *_ = call.operands
    table = call.batch.block_table.tolist()
    slots = [
        table[request][key // PAGE] * PAGE + key % PAGE
        for request, (queries, keys) in enumerate(lengths)
        for key in range(keys - queries, keys)
    ]
    generator = torch.Generator().manual_seed(1)
    sizes = call.problem.head_size, call.problem.value_size
    tokens = torch.randn(len(slots), k.shape[2], sum(sizes), generator=generator)
    key, value = tokens.to(q.device, dtype).split(sizes, dim=-1)
    slots = torch.tensor(slots, device=q.device)
    descales = call.scoring.k_descale, call.scoring.v_descale
    return CacheWrite(key, value, k, v, slots, *descales, call.problem.kv_format)


def check_write(target, case, dtype=BF16):
    """One launch leaves the bits that two would, in the output and in the cache."""
    results = []
    for fused in (False, True):
        call = resolved(target.build(case))
        q, k, v, out, _ = call.operands
        write = new_tokens(call, case.lengths, dtype)
        plan = WritingPlan(call.problem, call.limits, target.device, kernel=target.family)
        plan.take_over_writes()
        plan.update(call.batch)
        if fused:
            plan.write_and_run(write, q, call.scoring, out=out)
        else:
            descales = {"k_descale": write.k_descale, "v_descale": write.v_descale}
            write_cache(*write[:5], **descales, kv_format=write.kv_format, kernel=target.family)
            plan.run(q, k, v, call.scoring, out=out)
        results.append((out, k, v))
    for name, ours, expected in zip(("out", "k", "v"), *reversed(results), strict=True):
        assert_same_bits(ours, expected, name)
    return plan


@on_writers
@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({"lengths": DECODES, "kv_heads": 4, "strides": "side_by_side"}, BF16),
        ({"lengths": ((1, 3000),), "window": (127, 0), "q_dtype": FP8, "descales": "head"}, BF16),
        ({"lengths": ((4, 18), (3, 3), (4, 513), (1, 90)), "kv_dtype": FP8, "q_dtype": FP16}, FP16),
        ({"lengths": ((4, 18), (3, 3), (1, 513)), "kv_format": "int_k8v4", "group_size": 2}, BF16),
        pytest.param(
            {"lengths": ((1, 20),) * 200, "kv_format": "fp8_per_token_head", "head_size": 128},
            BF16,
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["decodes", "window", "verify", "compact", "many"],
)
def test_a_decode_stores_its_own_tokens(target, fields, dtype):
    check_write(target, Case(**fields), dtype)


@on([HOPPER, WRITERS[0]])
def test_it_does_so_beside_shared_prefixes(target):
    assert check_write(target, tree(target, ONE_PREFIX)).saved_keys() > 0


@on([HOPPER, WRITERS[0]])
def test_a_request_sees_the_token_that_fills_a_page_of_its_prefix_in_the_same_step(target):
    """The last request fills the page, so its block comes last, if at all, to store that token."""
    keys = 8192 if target.on_gpu else 512
    lengths = (*[(1, keys + 1)] * 11, (1, keys))
    shared = tuple((request, 11, keys // PAGE) for request in range(11))
    assert check_write(target, Case(lengths=lengths, shared=shared)).saved_keys() == 0


@on([HOPPER])
def test_other_plans_leave_the_write_to_its_own_launch(target):
    call = resolved(target.build(Case(lengths=((1, 30), (70, 70)))))
    plan = WritingPlan(call.problem, call.limits, target.device, kernel=target.family)
    plan.take_over_writes()
    assert not plan.writes


MIXED = Case(lengths=((1, 900), (150, 150), (2, 40), (70, 600), (3, 0)), sinks=BF16)


@on([HOPPER, interpreted("sm_90"), *TARGETS])
@pytest.mark.parametrize(
    "case",
    [
        replace(MIXED, head_size=80),
        pytest.param(replace(MIXED, q_dtype=FP8, head_size=128), marks=pytest.mark.exhaustive),
        pytest.param(None, marks=pytest.mark.exhaustive),
    ],
    ids=["mixed", "fp8", "shared"],
)
def test_an_fp8_output_is_the_float32_one_over_its_descale_rounded_once(target, case):
    inputs = target.build(case or tree(target, ONE_PREFIX))
    call, descale = resolved(inputs), target.floats([0.004])
    q, k, v, *_ = call.operands
    exact = torch.zeros_like(inputs.out, dtype=torch.float32)
    out = torch.zeros_like(exact).to(FP8)
    for into, scoring in ((exact, call.scoring), (out, replace(call.scoring, out_descale=descale))):
        problem = replace(call.problem, out_dtype=into.dtype)
        plan = Plan(problem, call.limits, target.device, kernel=target.family)
        plan.update(call.batch)
        plan.run(q, k, v, scoring, out=into)
    expected = (exact / descale).clamp(-448, 448)
    assert case is None or expected.abs().max() == 448
    # Half a step of e4m3, whose smallest is 2^-9.
    torch.testing.assert_close(out.float(), expected, rtol=2**-4 * 1.01, atol=2**-10 * 1.01)


def test_a_descale_needs_an_fp8_output():
    call = resolved(TARGETS[0].build(Case(lengths=((1, 5),))))
    plan = Plan(call.problem, call.limits, "cpu")
    plan.update(call.batch)
    scoring = replace(call.scoring, out_descale=torch.ones(1))
    with pytest.raises(ValueError, match="an FP8 out only"):
        plan.run(*call.operands[:3], scoring, out=call.operands.out)
