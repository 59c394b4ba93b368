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
from benchmarks.contenders import PEERS, runners
from benchmarks.inputs import build_inputs
from benchmarks.limit import limit_us
from benchmarks.method import Method
from benchmarks.results import Record, describe_failure
from benchmarks.runner import Runner
from benchmarks.timing import Graph, capture, host_us, time_graphs

XQA_PAGE_SIZE = 16


class DeviceLostError(RuntimeError):
    """A kernel faulted, and this process cannot use the GPU again."""

    def __init__(self, contender: str, failure: str) -> None:
        super().__init__(f"{contender} faulted the device: {failure}")
        self.contender = contender


def new_row(case: Case, method: Method, card: str) -> Record:
    row: Record = {"suite": case.suite, "group": case.group, "phase": case.phase}
    row |= {"limit_us": limit_us(case, card)}
    if method.back_to_back and case.page_size == XQA_PAGE_SIZE and case.name in _recorded_xqa():
        row["recorded_xqa_us"] = _recorded_xqa()[case.name]
    return row | {"contenders": {}}


def measure(case: Case, contenders: Sequence[str], device: torch.device, method: Method) -> Record:
    """Each contender's time, error and cost of planning, or its `failure`."""
    inputs = build_inputs(case, device)
    expected = Expected(inputs)
    results: Record = {}
    entries: list[tuple[str, Runner, Graph]] = []
    for name in contenders:
        with _recording_failure(name, results, inputs.device):
            entries += [
                (name, runner, capture(runner, spaced=not method.back_to_back))
                for runner in runners(name, inputs, method)
            ]

    settings: dict[str, list[tuple[Record, Runner]]] = {}
    times = time_graphs([graph for _, _, graph in entries])
    for (name, runner, _), us in zip(entries, times, strict=True):
        runner.collect()
        verdict = expected.judge(runner.out, peer=name in PEERS)
        result: Record = {"setting": runner.setting, "us": us, **verdict}
        settings.setdefault(name, []).append((result, runner))

    for name, tried in settings.items():
        best, runner = min(tried, key=lambda pair: ("failure" in pair[0], pair[0]["us"]))
        others = [result for result, _ in tried if result is not best]
        results[name] = best | ({"other_settings": others} if others else {})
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
