"""An engine in a process of its own, which runs the jobs that it is sent."""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.llm.setup import Setup, describe_engine, import_engine, start_engine
from benchmarks.results import Record, describe_failure

if TYPE_CHECKING:
    from vllm import LLM

Job = Callable[["LLM"], Iterable[Record]]
SILENCE_SECONDS = 900


class EngineProcess:
    """It imports vLLM at once, and leaves the GPU alone until its first job starts the engine."""

    def __init__(self, setup: Setup, log: Path) -> None:
        self.setup = setup
        self.stopped = False
        self._log = log
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(setup, theirs, log))
        self._process.start()
        theirs.close()

    def send(self, job: Job) -> None:
        with suppress(ConnectionError):  # It failed in its imports, and its record says why.
            self._pipe.send(job)

    def records(self, deadline: float) -> Iterator[Record]:
        """Those of the last job. A failure is the last of them, and stops the process."""
        try:
            while self._pipe.poll(max(0, min(SILENCE_SECONDS, deadline - time.monotonic()))):
                if (record := self._pipe.recv()) is None:
                    return
                if "failure" in record:
                    break
                yield record
            else:
                spent = time.monotonic() >= deadline
                record = {"out_of_time": True} if spent else {"failure": "it stopped answering"}
        except (EOFError, ConnectionError):
            record = {"failure": f"the engine's process died; see {self._log.name}"}
        self.stop()
        yield record

    def stop(self) -> None:
        """Returns when the process has ended, so that its GPU memory is free."""
        self.stopped = True
        self._process.kill()
        self._process.join()


def _serve(setup: Setup, pipe: Connection, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        import_engine(setup)
        job = pipe.recv()
        began = time.perf_counter()
        llm = start_engine(setup)
        pipe.send({"start_up_seconds": time.perf_counter() - began, **describe_engine(llm)})
        while True:
            for record in job(llm):
                pipe.send(record)
            sys.stdout.flush()
            pipe.send(None)
            job = pipe.recv()
    except Exception as error:
        traceback.print_exc()
        sys.stdout.flush()
        pipe.send({"failure": describe_failure(error)})
