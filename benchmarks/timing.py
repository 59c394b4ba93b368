"""Device time from replays of CUDA graphs, and host time of eager calls."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median

import torch

from benchmarks.runner import Runner

FEWEST_CALLS = 8
FEWEST_REPLAYS = 3
MOST_REPLAYS = 15
SECONDS_PER_GRAPH = 0.15
SLOW_CALL_SECONDS = 0.003


class Graph:
    """Calls that rotate over the input sets. The CPU replays them eagerly.

    In a model, attention never follows attention, so it cannot overlap its own last launch. A
    `spaced` graph therefore has a one-element addition before each call.
    """

    def __init__(
        self, call: Callable[[int], object], sets: int, device: torch.device, spaced: bool = False
    ) -> None:
        self._call = call  # also keeps alive the tensors that the captured launches point to
        self._sets = sets
        self.device = device
        self.spacer = torch.zeros(1, device=device).add_(1) if spaced else None
        # An eager call loads the kernels, and takes the place of our first launch after planning,
        # which unlike a model's other layers may not overlap the kernel before it.
        call(0)
        # A graph of several calls spreads the cost of its own launch, which a slow call dwarfs.
        slow = sets < FEWEST_CALLS and _seconds(lambda: call(0), device) > SLOW_CALL_SECONDS
        self.calls = sets if slow else sets * math.ceil(FEWEST_CALLS / sets)
        self._graph = self._capture(device) if device.type == "cuda" else None
        self.first_replay_seconds = self.replay()() * self.calls / 1e6

    def replay(self) -> Callable[[], float]:
        """Queue a replay. The function returned waits for it and gives microseconds per call."""
        if self._graph is None:
            began = time.perf_counter()
            self._call_all()
            seconds = time.perf_counter() - began
            return lambda: 1e6 * seconds / self.calls
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        end.record()

        def wait() -> float:
            end.synchronize()
            return 1e3 * start.elapsed_time(end) / self.calls

        return wait

    def _call_all(self) -> None:
        for call in range(self.calls):
            if self.spacer is not None:
                self.spacer.add_(1)
            self._call(call % self._sets)

    def _capture(self, device: torch.device) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also empty the allocator's cache, which outlasts most cases.
        torch.cuda.synchronize(device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._call_all()
            finally:
                graph.capture_end()
        return graph


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    began = time.perf_counter()
    call()
    wait(device)
    return time.perf_counter() - began


@cache
def _spacers_alone(calls: int, device: torch.device) -> Graph:
    return Graph(lambda _: None, calls, device, spaced=True)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(runner: Runner, spaced: bool = True) -> Graph:
    """Leaves NaN in the runner's output, so that a later check sees only timed replays."""
    graph = Graph(runner.attend, len(runner.out), runner.out.device, spaced)
    runner.out.fill_(math.nan)
    return graph


def time_graphs(graphs: Sequence[Graph]) -> list[float]:
    """Median microseconds per call of each graph, less what its spacers take alone."""
    spacers = {
        graph: _spacers_alone(graph.calls, graph.device)
        for graph in graphs
        if graph.spacer is not None
    }
    timed = [*graphs, *dict.fromkeys(spacers.values())]
    times = dict(zip(timed, _medians(timed), strict=True))
    return [times[graph] - (times[spacers[graph]] if graph in spacers else 0) for graph in graphs]


def _medians(graphs: Sequence[Graph]) -> list[float]:
    """Microseconds per call.

    Heavy kernels throttle the card, so the graphs take turns in shuffled order and meet the same
    clocks. A slow graph plays in fewer rounds, spread over the whole measurement.
    """
    shares = [SECONDS_PER_GRAPH / graph.first_replay_seconds for graph in graphs]
    replays = [min(MOST_REPLAYS, max(FEWEST_REPLAYS, int(share))) for share in shares]
    waits: list[list[Callable[[], float]]] = [[] for _ in graphs]
    rng = random.Random(0)
    for turn in range(MOST_REPLAYS):
        for index in rng.sample(range(len(graphs)), len(graphs)):
            if turn * replays[index] % MOST_REPLAYS < replays[index]:
                waits[index].append(graphs[index].replay())
    return [median(wait() for wait in samples) for samples in waits]


def time_runners(*runners: Runner) -> list[float]:
    """Microseconds per call of each runner, whose `out` then holds its timed output."""
    return time_graphs([capture(runner) for runner in runners])


def host_us(call: Callable[[], object], calls: int = 25) -> float:
    """Median microseconds that the CPU spends in `call`, which must not wait for the device."""
    samples = []
    for _ in range(calls):
        began = time.perf_counter()
        call()
        samples.append(1e6 * (time.perf_counter() - began))
    return median(samples)
