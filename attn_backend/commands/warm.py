"""`attn-backend warm`."""

from __future__ import annotations

import argparse
import os
import stat
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from attn_backend.commands.machine import vllm_obstacle
from attn_backend.jit import cache, rehearsal
from attn_backend.jit.nvrtc import CompileError
from attn_backend.kernels.precompile import TARGETS

_SERVED = [arch for arch, card in TARGETS.items() if card.capability >= (7, 5)]  # by vLLM
_NOT_FOR_VOLTA = (
    "whose start-up it cannot rehearse. Start the server once on the card, and keep the folder "
    f"that {cache.CACHE_VARIABLE} names"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hub")
    parser.add_argument("--arch", required=True, choices=_SERVED, help="the deployment's card")


def run(model: str, arch: str, flags: Sequence[str]) -> int:
    if obstacle := vllm_obstacle(on_volta_release=_NOT_FOR_VOLTA):
        print(obstacle, file=sys.stderr)
        return 1
    try:
        kernels = _wanted(model, arch, flags)
    except Exception as error:  # vLLM and its models refuse a setting with any type.
        cause = f"{type(error).__name__}: {error}"
        print(f"attn-backend warm cannot build {model} for {arch}. {cause}", file=sys.stderr)
        return 1
    if not kernels:
        print("This deployment loads none of our kernels, so there is nothing to compile.")
        return 0
    try:
        with cache.published():
            _compile(kernels)
    except CompileError as error:
        print(error, file=sys.stderr)
        return 1
    except OSError as error:
        print(f"{cache.CACHE_VARIABLE} must name a folder to write to: {error}", file=sys.stderr)
        return 1
    folder = cache.directory().absolute()
    print(f"{len(kernels)} kernels for {arch} are in {folder}.")
    print(f"Serve with {cache.CACHE_VARIABLE}={folder}.")
    if closed := [path for path in folder.parents if not path.stat().st_mode & stat.S_IXOTH]:
        print(f"Other users cannot enter {closed[-1]}. To serve as one, fill a folder outside it.")
    return 0


def _wanted(model: str, arch: str, flags: Sequence[str]) -> Collection[rehearsal.Wanted]:
    from attn_backend.integrations.vllm.warm import choose_platform

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # The rest would describe a CPU engine.
    kernels = rehearsal.begin(TARGETS[arch]).kernels
    choose_platform()
    from attn_backend.integrations.vllm.warm.start import rehearse

    rehearse(model, flags)
    return kernels.values()


def _compile(kernels: Collection[rehearsal.Wanted]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        labels = {pool.submit(kernel.compile): kernel.label for kernel in kernels}
        for number, future in enumerate(as_completed(labels), 1):
            future.result()
            print(f"[{number}/{len(kernels)}] {labels[future]}", flush=True)
