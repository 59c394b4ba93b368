"""Run `attn-backend warm`, then an engine with the same flags that may not compile.

Without a GPU the engine takes the CPU for the card, and fetches its kernels but launches none.
"""

import io
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from attn_backend.jit import cache, compiler
from attn_backend.kernels.triton import launch
from tests.cards import CARDS


class Warmed(NamedTuple):
    printed: str
    written: set[str]
    """The names of the cache's entries."""
    fetched: set[str]
    """Those that the engine read."""


def run(job, model_path):
    from tests.engine import offline
    from tests.engine.served import as_flags

    card = job.emulated_card
    arch = card or "sm_{}{}".format(*torch.cuda.get_device_capability())
    folder = Path(tempfile.mkdtemp(dir=Path(model_path).parent))
    os.environ[cache.CACHE_VARIABLE] = str(folder)
    flags = as_flags(offline._settings(job, folder.parent))
    printed = _python("-m", "attn_backend", "warm", model_path, f"--arch={arch}", *flags)
    written = {path.name for path in folder.iterdir()}
    if not written:
        return Warmed(printed, written, set())

    _forbid_compiles()
    triton_sources = _stand_in_for(CARDS[card]) if card else []
    with cache.published() as paths:
        offline.run(replace(job, emulated_card=None), model_path)
    fetched = {path.name for path in paths}
    if triton_sources:  # This process's kernels are interpreted, and so have no hash.
        fetched |= set(_python("-m", __name__, card, data=_pickled(triton_sources)).split())
    return Warmed(printed, written, fetched)


def _python(*arguments, data=None):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments],
        input=data,
        env=environment | {"ATTN_BACKEND_CPU": "0"},
        stdout=subprocess.PIPE,
    )
    print(done.stdout.decode())
    done.check_returncode()
    return done.stdout.decode()


def _forbid_compiles():
    from attn_backend.jit import triton_cache

    def refuse(source, *args, **kwargs):
        raise AssertionError(f"warm left out {source}")

    compiler.compile_source = refuse
    triton_cache.triton = type("Triton", (), {**vars(triton_cache.triton), "compile": refuse})


def _stand_in_for(card):
    """Returns the list in which Triton's sources will be noted."""
    from attn_backend.integrations.vllm import layer
    from attn_backend.jit.driver import Kernel
    from attn_backend.kernels import cards, merge_states
    from attn_backend.kernels.cuda.schedule import CudaSchedule
    from attn_backend.kernels.triton.schedule import TritonSchedule

    def fetch(kernel, source, arch, *args, **kwargs):
        cache.cubin(source, arch)

    sources = []
    cards.Card = lambda **properties: card
    cards.describe.cache_clear()
    layer._has_graphs = lambda config: not config.model_config.enforce_eager
    merge_states._runs_triton = lambda device: True
    Kernel.__init__ = fetch
    launch.Kernel.__init__ = lambda kernel, source, device: sources.append(source)
    Kernel.launch = launch.Kernel.launch = lambda *args, **kwargs: None
    CudaSchedule.run = TritonSchedule.run = lambda self, operands, scoring: operands.out.zero_()
    return sources


def _pickled(sources):
    """With Triton's functions by name."""
    from triton.runtime.interpreter import InterpretedFunction

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, InterpretedFunction):
                return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__name__}",)
            if callable(value) and getattr(value, "__name__", "") == "<lambda>":
                return str, ("on the host",)
            return NotImplemented

    Pickler(data := io.BytesIO()).dump(sources)
    return data.getvalue()


if __name__ == "__main__":
    _forbid_compiles()
    with cache.published() as entries:
        for each in pickle.load(sys.stdin.buffer):
            launch.compile_for(each, CARDS[sys.argv[1]])
    print(*(entry.name for entry in entries))
