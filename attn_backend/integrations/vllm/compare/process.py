"""Give an engine a process of its own, so that all of its GPU memory comes back."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from attn_backend.integrations.vllm.compare import CompareError

Result = TypeVar("Result")
Progress = Callable[[str], None]

_POLL_SECONDS = 1
_EXIT_SECONDS = 60


def run_apart(work: Callable[[Progress], Result], progress: Progress, log: Path) -> Result:
    """All that `work` prints goes to `log`. Any failure is raised here as a CompareError."""
    # A fork spares another import of vLLM, but CUDA does not survive one.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_initialized() else "fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(work, theirs, log))
    process.start()
    try:
        # The engine's workers inherit the pipe, so it stays open if the process dies.
        while process.is_alive() or ours.poll():
            if not ours.poll(_POLL_SECONDS):
                continue
            kind, content = ours.recv()
            if kind == "progress":
                progress(content)
                continue
            process.join(_EXIT_SECONDS)
            if kind == "error":
                raise content
            result: Result = content
            return result
        raise CompareError(f"the engine died with status {process.exitcode}; see {log}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _work(work: Callable[[Progress], object], pipe: Connection, log: Path) -> None:
    os.setsid()  # Its workers join the group, and so can be ended with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        message = "result", work(lambda step: pipe.send(("progress", step)))
    except CompareError as error:
        traceback.print_exc()
        message = "error", error
    except Exception as error:
        traceback.print_exc()
        message = "error", CompareError(f"{type(error).__name__}: {error}\nSee {log}")
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(message)
    os._exit(0)  # An orderly exit takes seconds, and would wait for an engine that half started.


def _end_with_parent() -> None:
    """A signal that kills the command misses this session, which would keep the GPU's memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
