"""Start engines side by side, and let them take turns on the GPU.

A cold start is minutes of work for the CPU, so as many engines start together as the card's memory
holds. They form a wave. The next wave imports vLLM meanwhile.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path

from benchmarks.llm.process import EngineProcess, Job
from benchmarks.llm.setup import Setup
from benchmarks.results import Record, save

GATE_POLL_SECONDS = 0.2


def waves(setups: Sequence[Setup], memory_gib: float) -> list[list[Setup]]:
    """Rivals, which differ only in their backend, share a wave if any wave can hold them."""
    packed: list[list[Setup]] = [[]]

    def make_room(newcomers: Sequence[Setup]) -> None:
        if packed[-1] and sum(setup.gib for setup in (*packed[-1], *newcomers)) > memory_gib:
            packed.append([])

    for _, group in groupby(setups, lambda setup: (setup.model, setup.cache)):
        rivals = list(group)
        make_room(rivals)
        for setup in rivals:
            make_room([setup])
            packed[-1].append(setup)
    return packed


@dataclass(frozen=True, kw_only=True)
class Turns:
    """Every record, or failure, is added to `results["runs"]` and saved as it comes."""

    results: Record
    out: Path
    """vLLM's log goes beside it."""
    warm_up: Job
    """All engines of a wave run it at once."""
    jobs: Mapping[str, Job]
    """One engine at a time runs each of these, once a round."""
    rounds: int = 1
    budget: float = math.inf
    """Seconds for everything."""
    gate: Path | None = None
    """No job is timed until this file exists."""
    spawn: Callable[[Setup, Path], EngineProcess] = EngineProcess

    def run(self, setups: Sequence[Sequence[Setup]]) -> None:
        deadline = time.monotonic() + self.budget
        save(self.results, self.out)
        log = self.out.with_suffix(".log")
        spawned: list[list[EngineProcess]] = []
        try:
            for number in range(len(setups)):
                due = setups[len(spawned) : number + 2]
                spawned += [[self.spawn(setup, log) for setup in wave] for wave in due]
                self._start(spawned[number], deadline)
                share = (deadline - time.monotonic()) / (len(setups) - number)
                self._alternate(spawned[number], time.monotonic() + share, deadline)
                for engine in spawned[number]:
                    engine.stop()
        finally:
            for wave in spawned:
                for engine in wave:
                    engine.stop()

    def _start(self, engines: Sequence[EngineProcess], deadline: float) -> None:
        for engine in engines:
            engine.send(self.warm_up)
        for engine in engines:
            self._collect(engine, deadline)
        while self.gate and not self.gate.exists() and time.monotonic() < deadline:
            time.sleep(GATE_POLL_SECONDS)

    def _alternate(
        self, engines: Sequence[EngineProcess], share_ends: float, deadline: float
    ) -> None:
        """The first round may use all the time left. Later ones run the jobs that fit the share."""
        seconds: dict[str, float] = {}
        for number, (name, job) in product(range(self.rounds), self.jobs.items()):
            began = time.monotonic()
            if number and began + seconds[name] > share_ends:
                continue
            for engine in reversed(engines) if number % 2 else engines:
                if not engine.stopped:
                    engine.send(job)
                    self._collect(engine, deadline)
            seconds[name] = time.monotonic() - began

    def _collect(self, engine: EngineProcess, deadline: float) -> None:
        for record in engine.records(deadline):
            if "card" in record:
                self.results["card"] = record.pop("card")
            self.results["runs"].append(engine.setup.labels | record)
            save(self.results, self.out)
            shown = (f"{k}={v:.4g}" if type(v) is float else f"{k}={v}" for k, v in record.items())
            print(*engine.setup.labels.values(), *shown, file=sys.stderr, flush=True)
