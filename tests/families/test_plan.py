"""A plan as an engine uses it: fixed buffers, many steps, and graphs where the device has them."""

from dataclasses import replace

import pytest
import torch

from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.engine_step import EngineStep, limits_and_batches
from tests.targets import assert_right, on_every_family

pytestmark = [on_every_family, pytest.mark.parametrize("kernel", ["decode", "prefill"])]


@pytest.mark.parametrize("captured", ["run", "update_and_run"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"q_dtype": FP8}, {"window": (127, 0)}],
    ids=["bf16", "fp8", "window"],
)
def test_one_graph_serves_any_batch(target, kernel, settings, captured):
    limits, batches = limits_and_batches(kernel)
    cases = [Case(lengths=lengths, scale="request", **settings) for lengths in batches]
    step = EngineStep(target, cases[0], limits)
    step.load(target.build(cases[0]))
    step.update()

    def update_and_run():
        step.update()
        step.run()

    replay = target.record(step.run if captured == "run" else update_and_run)
    for seed, case in enumerate([*cases[1:], cases[0]]):
        inputs = target.build(replace(case, seed=seed))
        step.load(inputs)
        if captured == "run":
            step.update(requests=len(case.lengths))
        replay()
        assert_right(inputs, step.out, step.lse)


def test_a_graph_sees_a_changed_scale_tensor(target, kernel):
    limits, batches = limits_and_batches(kernel)
    inputs = target.build(Case(lengths=batches[0], scale="request"))
    step = EngineStep(target, inputs.case, limits)
    step.load(inputs)
    step.update()
    replay = target.record(step.run)
    for factor in (0.5, 3.0):
        inputs.tensors["softmax_scale"][::2] *= factor
        step.scales[: len(batches[0])] = inputs.tensors["softmax_scale"] / step.LAYER_SCALE
        replay()
        assert_right(inputs, step.out, step.lse)


def test_layers_share_a_plan_back_to_back(target, kernel):
    """With no gap between launches, a layer's scratch must not leak into the next one's result."""
    limits, batches = limits_and_batches(kernel)
    inputs = target.build(Case(lengths=batches[0], scale="request"))
    step = EngineStep(target, inputs.case, limits)
    step.load(inputs)
    step.update()
    factors = (0.5, 2.0, 1.0, 0.25)
    scorings = [replace(step.scoring, softmax_scale=step.LAYER_SCALE * f) for f in factors]
    outs = [torch.empty_like(step.out) for _ in factors]

    def layers():
        for scoring, out in zip(scorings, outs, strict=True):
            step.plan.run(step.q, step.k, step.v, scoring, out=out)

    target.record(layers)()
    for factor, out in zip(factors, outs, strict=True):
        scale = {"softmax_scale": inputs.tensors["softmax_scale"] * factor}
        assert_right(replace(inputs, tensors=inputs.tensors | scale), out[: sum(inputs.rows)], None)
