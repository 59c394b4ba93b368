"""A plan refuses what it was not built for, also after it has accepted a call."""

from dataclasses import replace

import pytest
import torch

from attn_backend import Batch, Limits, Plan, Problem, Scoring

PROBLEM = Problem(
    q_heads=4,
    kv_heads=2,
    head_size=8,
    value_size=8,
    q_dtype=torch.float32,
    kv_dtype=torch.float32,
    out_dtype=torch.float32,
    page_size=4,
)
LIMITS = Limits(requests=3, tokens=6)
BATCH = Batch(
    requests=2,
    cu_seqlens_q=torch.tensor([0, 1, 3, 3], dtype=torch.int32),
    block_table=torch.zeros(3, 1, dtype=torch.int32),
    seqused_k=torch.tensor([4, 2, 0], dtype=torch.int32),
)
SCORING = Scoring(softmax_scale=1.0, request_scales=torch.ones(2))
CALL = {
    "q": torch.ones(3, 4, 8),
    "k": torch.ones(1, 4, 2, 8),
    "v": torch.ones(1, 4, 2, 8),
    "scoring": SCORING,
    "out": torch.empty(3, 4, 8),
    "lse": torch.empty(4, 3),
}


@pytest.fixture
def plan():
    plan = Plan(PROBLEM, LIMITS, "cpu")
    plan.update(BATCH)
    plan.run(**CALL)
    return plan


def test_run_needs_an_update_first():
    with pytest.raises(RuntimeError, match="update"):
        Plan(PROBLEM, LIMITS, "cpu").run(**CALL)


@pytest.mark.parametrize("name", ["q", "k", "v", "out", "lse"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.half(),
        lambda x: x.to("meta"),
        lambda x: x[..., :2],
        lambda x: torch.ones(*x.shape, 2)[..., 0],
        lambda x: x.tolist(),
    ],
    ids=["dtype", "device", "shape", "strides", "type"],
)
def test_run_refuses_a_changed_operand(plan, name, spoil):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        plan.run(**CALL | {name: spoil(CALL[name])})


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_run_refuses_misaligned_rows_unless_planned_for(plan, name):
    shape = CALL[name].shape
    shifted = torch.ones(shape.numel() + 1)[1:].view(shape)
    widened = torch.ones(*shape[:-1], 9)[..., :8]
    lenient = Plan(replace(PROBLEM, aligned=False), LIMITS, "cpu")
    lenient.update(BATCH)
    for tensor in (shifted, widened):
        call = CALL | {"out": torch.zeros(3, 4, 8), name: tensor}
        with pytest.raises(ValueError, match=f"^{name} has rows that do not start"):
            plan.run(**call)
        lenient.run(**call)
        assert call["out"].equal(torch.ones(3, 4, 8))


def test_run_refuses_more_rows_than_the_limit(plan):
    with pytest.raises(ValueError, match=r"limits\.tokens is 6"):
        plan.run(**CALL | {"q": torch.ones(7, 4, 8), "out": torch.empty(7, 4, 8), "lse": None})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("request_scales", torch.ones(1)),
        ("request_scales", torch.ones(4)[::2]),
        ("sinks", torch.ones(8)[::2]),
        ("alibi_slopes", torch.ones(4)),
        ("k_descale", torch.ones(1, 2)),
        ("v_descale", 0.5),
    ],
)
def test_run_refuses_a_changed_scoring(plan, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        plan.run(**CALL | {"scoring": replace(SCORING, **{name: value})})


def test_a_larger_batch_needs_more_scales(plan):
    plan.update(replace(BATCH, requests=3))
    with pytest.raises(ValueError, match="request_scales has shape"):
        plan.run(**CALL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"requests": 4}, "limits.requests"),
        ({"seqused_k": BATCH.seqused_k[:1]}, "seqused_k has shape"),
        ({"seqused_k": BATCH.cu_seqlens_q[::2]}, "seqused_k has strides"),
        ({"block_table": None}, "needs block_table"),
        ({"padded_queries": 2}, "padded_queries"),
        ({"seqused_k": BATCH.seqused_k + 1}, r"seqused_k\[0\] is 5"),
    ],
)
def test_update_refuses_a_mismatched_batch_and_drops_the_last(plan, changes, message):
    with pytest.raises(ValueError, match=message):
        plan.update(replace(BATCH, **changes))
    with pytest.raises(RuntimeError, match="holds no batch"):
        plan.run(**CALL)


def test_what_is_no_record_is_named(plan):
    with pytest.raises(TypeError, match="scoring must be a Scoring"):
        plan.run(**CALL | {"scoring": 0.125})
    with pytest.raises(TypeError, match="batch must be a Batch"):
        plan.update(None)
    with pytest.raises(RuntimeError, match="holds no batch"):
        plan.run(**CALL)
    with pytest.raises(TypeError, match="problem must be a Problem"):
        Plan(LIMITS, PROBLEM, "cpu")
    with pytest.raises(TypeError, match="limits must be a Limits"):
        Plan(PROBLEM, None, "cpu")


def test_run_reads_the_descales_of_its_batch_and_no_others(plan):
    descales = torch.tensor([[1.0, 1], [1, 1], [0, 0]])
    call = CALL | {"scoring": replace(SCORING, k_descale=descales)}
    plan.run(**call)
    descales[1, 1] = -1
    with pytest.raises(ValueError, match="k_descale must be positive"):
        plan.run(**call)


@pytest.mark.parametrize("limits", [LIMITS, Limits(requests=2, tokens=100, query_len=3)])
def test_update_refuses_padded_rows_over_the_limits(limits):
    plan = Plan(replace(PROBLEM, page_size=None), limits, "cpu")
    with pytest.raises(ValueError, match="padded_queries"):
        plan.update(Batch(requests=2, padded_queries=4, padded_keys=9))


@pytest.mark.parametrize(
    ("record", "name", "value"),
    [
        (SCORING, "softmax_scale", 0.0),
        (SCORING, "softmax_scale", torch.ones(2)),
        (SCORING, "request_scales", torch.tensor([1.0, torch.inf])),
        (LIMITS, "requests", 0),
        (LIMITS, "query_len", 1.0),
        (PROBLEM, "window", [127, 0]),
        (PROBLEM, "page_size", 0),
    ],
)
def test_records_refuse_bad_fields_when_built(record, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        replace(record, **{name: value})


def test_a_latent_plan_refuses_values_that_are_not_in_the_keys():
    plan = Plan(replace(PROBLEM, latent=True), LIMITS, "cpu")
    plan.update(BATCH)
    plan.run(**{**CALL, "v": CALL["k"]})
    with pytest.raises(ValueError, match="view of k's leading columns"):
        plan.run(**CALL)


def test_more_rows_than_32_bits_count_are_refused():
    with pytest.raises(ValueError, match="query heads"):
        Plan(replace(PROBLEM, q_heads=8), Limits(requests=1, tokens=2**28), "cpu")
