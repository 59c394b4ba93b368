"""The command that refits the planner's costs, on synthetic times."""

import random
from collections import Counter
from dataclasses import asdict

import pytest

from benchmarks.costs import __main__ as costs
from benchmarks.costs.fit import fit, shapes
from benchmarks.costs.phases import phases
from benchmarks.runner import problem_of
from tests.cards import CARDS
from tests.compile import host_planner
from tests.emulator import needs_emulator

TRUE = {
    "launch": 1500,
    "key tile": 520,
    "key tile, all busy": 1310,
    "work tile": 2200,
    "merge": 1700,
    "split": 110,
}


def true_time(shape):
    return sum(TRUE[term] * count for term, count in shape.counts.items())


@pytest.mark.parametrize("card", ["sm_60", "sm_75", "sm_80", "sm_90"])
def test_the_shapes_tell_every_cost_apart_under_noise(card):
    rng = random.Random(0)
    found = phases(CARDS[card], 128, "fp16")
    assert [phase.name.split(", ")[-1] for phase in found] == ["decode", "decode", "prefill"]
    for phase in found:
        batches = shapes(phase)
        fitted, misfit = fit(batches, [true_time(shape) for shape in batches])
        assert fitted == pytest.approx(TRUE) and misfit < 1e-9
        fitted, misfit = fit(batches, [true_time(s) * rng.gauss(1, 0.003) for s in batches])
        assert fitted == pytest.approx(TRUE, rel=0.2) and 0 < misfit < 0.02


@needs_emulator
@pytest.mark.parametrize(("head_size", "kv"), [(64, "fp8"), (128, "fp16")])
def test_the_planner_makes_the_plans_that_the_fit_assumes(head_size, kv):
    decode, _, prefill = phases(CARDS["sm_90"], head_size, kv)
    for phase in (decode, prefill):
        for shape in shapes(phase):
            case, limits = shape.case(phase), shape.limits(phase)
            plan = host_planner.plan(problem_of(case), case.requests, **asdict(limits))
            items = plan.decode + plan.prefill
            lengths = [item.tile.steps for item in items] + [tile.steps for tile in plan.queue]
            assert len(lengths) == shape.work_tiles * shape.splits, shape
            each = shape.counts["work tile"]
            assert set(Counter(item.rank for item in items).values()) <= {each}
            assert each * max(lengths) == sum(n for t, n in shape.counts.items() if "key" in t)


def test_the_command_prints_fitted_costs_beside_the_present_ones(monkeypatch, tmp_path, capsys):
    def synthetic(phase, shape, device):
        if "any-batch" in phase.name and phase.name.endswith("decode"):
            raise RuntimeError("out of memory")
        return true_time(shape)

    monkeypatch.setattr(costs, "describe", lambda device: CARDS["sm_90"])
    monkeypatch.setattr(costs, "_plan", lambda *_: None)
    monkeypatch.setattr(costs, "_nanoseconds", synthetic)
    assert costs.main(["--device", "cpu", "--out", str(tmp_path / "costs.json")]) == 1
    lines = capsys.readouterr().out.splitlines()
    present = phases(CARDS["sm_90"], 576, "fp16")[0].present
    latent = next(line for line in lines if "head-576/fp16" in line)
    assert f"520 ({present['key tile']:,})" in latent and f"110 ({present['split']})" in latent
    assert sum("out of memory" in line for line in lines) == 4
