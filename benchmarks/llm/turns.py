"""Run a job on a series of engines: each in its own process, and one at a time on the GPU.

Two engines of these sizes do not fit on one card. What can overlap is Python's imports, so the
next processes start early and wait for their turn.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from benchmarks.llm.setup import Setup, import_engine, start_engine
from benchmarks.results import Record, describe_failure, save

if TYPE_CHECKING:
    from vllm import LLM

Job = Callable[["LLM"], Iterable[Record]]
WAITING_PROCESSES = 2
SILENCE_SECONDS = 600


def take_turns(
    setups: Sequence[Setup], job: Job, results: Record, out: Path, budget: float = float("inf")
) -> None:
    """Add the job's records, or its failure, to `results["runs"]` and save them as they come.

    No engine starts after `budget` seconds. vLLM's log goes beside `out`.
    """
    deadline = time.monotonic() + budget
    log = out.with_suffix(".log")
    save(results, out)
    workers: list[_Worker] = []
    try:
        for turn, setup in enumerate(tqdm(setups, unit="engine")):
            if time.monotonic() > deadline:
                records: Iterable[Record] = [{"failure": "not run: the time budget was spent"}]
            else:
                due = setups[len(workers) : turn + 1 + WAITING_PROCESSES]
                workers += [_Worker(later, job, log) for later in due]
                records = workers[turn].run()
            for record in records:
                if "card" in record:
                    results["card"] = record.pop("card")
                results["runs"].append(setup.labels | record)
                save(results, out)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, setup: Setup, job: Job, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(setup, job, theirs, log))
        self._process.start()
        theirs.close()
        self._log = log

    def run(self) -> Iterator[Record]:
        """Ends only when the process has, so that its GPU memory is free for the next."""
        with suppress(ConnectionError):  # It failed in its imports, and its record says why.
            self._pipe.send("go")
        try:
            while self._pipe.poll(SILENCE_SECONDS):
                if (record := self._pipe.recv()) is None:
                    return
                yield record
            yield {"failure": f"no answer in {SILENCE_SECONDS} s; see {self._log}"}
        except (EOFError, ConnectionError):
            yield {"failure": f"the engine's process died; see {self._log}"}
        finally:
            self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(setup: Setup, job: Job, pipe: Connection, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        import_engine(setup)
        pipe.recv()
        began = time.perf_counter()
        llm = start_engine(setup)
        pipe.send({"start_up_seconds": time.perf_counter() - began, "card": _card()})
        for record in job(llm):
            pipe.send(record)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failure": describe_failure(error)})
    sys.stdout.flush()
    pipe.send(None)


def _card() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
