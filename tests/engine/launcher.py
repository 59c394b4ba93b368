"""Give each job a process, a log and a result file: `python -m tests.engine.launcher FOLDER`.

Importing vLLM takes longer than any job, so this process does it once and forks. The import leaves
CUDA unstarted, which a fork needs. Turns begin when standard input closes, which says that the
models are written.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from tests.engine.jobs import Job
from tests.engine.releases import Release


@dataclass(frozen=True)
class Schedule:
    jobs: list[Job]
    model_paths: dict[str, str]
    release: Release
    on_gpu: bool
    timeout: float
    """Seconds that one job's turn may take."""
    total_timeout: float
    """Seconds after which unfinished jobs are ended, so that the others can be judged."""


def _import_engine(release, on_gpu):
    modules = (f"tests.engine.{release.offline}", *release.modules)
    # vLLM's CPU worker patches functions that the model runner imports by name, so it goes first.
    for module in modules if on_gpu else ("vllm.v1.worker.cpu_worker", *modules):
        with contextlib.suppress(ImportError):  # Only the jobs that need the module should fail.
            importlib.import_module(module)
    gc.freeze()  # vLLM collects garbage often, and each pass over its modules takes a second.


def _work(job, schedule, folder, turn):
    os.setpgid(0, 0)  # Lets the launcher end whatever the job has started.
    with (folder / f"{job}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.update(job.environment)
    try:
        offline = schedule.release.offline
        module = job.runner or ("soak" if job.soak else "served" if job.served else offline)
        runner = importlib.import_module(f"tests.engine.{module}")
        turn.recv()
        faulthandler.dump_traceback_later(schedule.timeout, exit=True)
        result = runner.run(job, schedule.model_paths[job.model])
    except Exception:
        result = traceback.format_exc()
        print(result)
    (folder / f"{job}.pickle").write_bytes(pickle.dumps(result))
    os._exit(0)  # An engine's orderly teardown takes seconds and proves nothing.


class _Slot:
    """A job's process, from before its turn until it is gone."""

    def __init__(self, job, schedule, folder):
        context = multiprocessing.get_context("fork")
        self.job = job
        waiting, self._turn = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(job, schedule, folder, waiting))
        self.process.start()
        self._waiting = waiting  # Kept open, so that a process that died early cannot fail `go`.

    def go(self):
        self._turn.send(None)

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def _take_turns(slots, width, started, seconds):
    queue, running = list(slots), []
    while (queue or running) and time.monotonic() - started < seconds:
        while queue and len(running) < width:
            running.append(queue.pop(0))
            running[-1].go()
        # A job's own children hold its sentinel open, so ask after each process as well.
        wait([slot.process.sentinel for slot in running], timeout=0.5)
        for slot in [slot for slot in running if not slot.process.is_alive()]:
            slot.end()
            running.remove(slot)
            print(f"{time.monotonic() - started:4.0f} s  {slot.job} ended")


def main(folder):
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    schedule = pickle.loads((folder / "schedule").read_bytes())
    _import_engine(schedule.release, schedule.on_gpu)
    slots = [_Slot(job, schedule, folder) for job in schedule.jobs]
    try:
        sys.stdin.read()
        width = min(len(os.sched_getaffinity(0)), 16 if schedule.on_gpu else 4)
        for alone in (False, True):
            turns = [slot for slot in slots if slot.job.alone == alone]
            _take_turns(turns, 1 if alone else width, started, schedule.total_timeout)
    finally:
        for slot in slots:
            if slot.process.is_alive():
                slot.end()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
