"""What a family must not do once it is warm: compile, launch more often, allocate or wait."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from attn_backend import attention
from attn_backend.jit import counters
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.engine_step import EngineStep, limits_and_batches
from tests.targets import TRITON, TUNED, assert_right, on

pytestmark = [on([*TUNED, TRITON]), pytest.mark.parametrize("kernel", ["decode", "prefill"])]

# Triton merges splits in a launch of its own.
LAYER_LAUNCHES = {target.family: 1 for target in TUNED} | {"triton": 2}


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def cost(call, *arguments):
    """The compiles, launches and allocations that `call` makes. It may not wait for the card."""

    def tallies():
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        return counters.compiles, counters.launches, allocations

    before = tallies()
    with without_waiting():
        call(*arguments)
    return tuple(new - old for new, old in zip(tallies(), before, strict=True))


def test_a_step_is_one_launch_to_plan_and_a_fixed_number_for_each_layer(target, kernel):
    limits, batches = limits_and_batches(kernel)
    step = EngineStep(target, Case(lengths=()), limits)
    for number, lengths in enumerate(batches):
        step.load(target.build(Case(lengths=lengths, scale="request", seed=number)))
        step.scoring = replace(step.scoring, softmax_scale=0.1 + number)
        assert cost(step.update, len(lengths)) == (0, 1, 0)
        assert cost(step.run) == (0, LAYER_LAUNCHES[target.family], 0)


def test_a_new_scale_costs_no_compile_and_no_launch(target, kernel):
    lengths = ((1, 1500), (2, 40)) if kernel == "decode" else ((1, 1500), (70, 300))
    inputs = target.build(Case(lengths=lengths, q_dtype=FP8, descales="head"))
    descales = {name: x.clone() for name, x in inputs.tensors.items() if "descale" in name}
    inputs.attend(target.family)
    _, launches, allocations = cost(inputs.attend, target.family)
    assert launches == 1 + LAYER_LAUNCHES[target.family]
    for scale in (0.05, 0.13523, target.floats([0.03, 0.2])):
        inputs.tensors["softmax_scale"] = scale
        assert cost(inputs.attend, target.family) == (0, launches, allocations)
        assert_right(inputs, *inputs.attend(target.family))
    assert all(inputs.tensors[name].equal(descale) for name, descale in descales.items())


def test_new_lengths_and_batch_sizes_cost_no_compile(target, kernel):
    limits, batches = limits_and_batches(kernel)

    def attend(inputs):
        attention(**inputs.tensors, max_seqlen_q=limits.query_len, kernel=target.family)

    first, *others = (target.build(Case(lengths=x, bounded=False)) for x in batches)
    attend(first)
    assert [cost(attend, inputs)[0] for inputs in others] == [0] * len(others)
