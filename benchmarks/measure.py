"""Time and check the contenders on one case."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from benchmarks.accuracy import Expected
from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS
from benchmarks.inputs import build_inputs
from benchmarks.limit import limit_us
from benchmarks.results import Record, describe_failure
from benchmarks.runner import Runner
from benchmarks.timing import Graph, capture, host_us, time_graphs


class DeviceLostError(RuntimeError):
    """A kernel faulted, and this process cannot use the GPU again."""

    def __init__(self, contender: str, failure: str) -> None:
        super().__init__(f"{contender} faulted the device: {failure}")
        self.contender = contender


def new_row(case: Case) -> Record:
    return {
        "group": case.group,
        "limit_us": limit_us(case),
        "recorded_xqa_us": _recorded_xqa().get(case.name),
        "contenders": {},
    }


def measure(case: Case, contenders: Sequence[str], device: torch.device | str) -> Record:
    """Each contender's time, error and cost of planning, or its `failure`."""
    inputs = build_inputs(case, device)
    expected = Expected(inputs)
    results: Record = {}
    entries: list[tuple[str, Runner, Graph]] = []
    for name in contenders:
        with _recording_failure(name, results, inputs.device):
            entries += [(name, runner, capture(runner)) for runner in CONTENDERS[name](inputs)]

    settings: dict[str, list[tuple[Record, Runner]]] = {}
    times = time_graphs([graph for _, _, graph in entries])
    for (name, runner, _), us in zip(entries, times, strict=True):
        result: Record = {"setting": runner.setting, "us": us, **expected.judge(runner.out)}
        settings.setdefault(name, []).append((result, runner))

    for name, tried in settings.items():
        best, runner = min(tried, key=lambda pair: ("failure" in pair[0], pair[0]["us"]))
        results[name] = best | {"other_settings": [r for r, _ in tried if r is not best]}
        with _recording_failure(name, results, inputs.device, key="plan_failure"):
            results[name] |= _planning_cost(runner)
    return results


def _planning_cost(runner: Runner) -> Record:
    plan = runner.plan
    if plan is None:
        return {}
    (device_us,) = time_graphs([Graph(lambda _: plan(), 1, runner.out.device)])
    return {"plan_device_us": device_us, "plan_host_us": host_us(plan)}


@contextmanager
def _recording_failure(
    name: str, results: Record, device: torch.device, key: str = "failure"
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        results.setdefault(name, {})[key] = describe_failure(error)
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise DeviceLostError(name, describe_failure(error)) from error


@cache
def _recorded_xqa() -> dict[str, float]:
    return dict(json.loads(Path(__file__).with_name("xqa.json").read_text())["microseconds"])
