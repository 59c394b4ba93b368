"""The contenders by name, and the work that readies them before the first case.

Beside the peers there are "ours", "ours:FAMILY" for a forced family, "ours@DIR" for the checkout in
a folder, and "unshared" for ours with `share_prefixes` off.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

import attn_backend
from benchmarks.cases import Case
from benchmarks.checkouts import load_checkout
from benchmarks.flashmla import flashmla_runner
from benchmarks.inputs import Inputs, build_inputs
from benchmarks.method import Method
from benchmarks.peers import fa3_runners, triton_runner
from benchmarks.runner import Runner, our_plan, our_runner, problem_of

OURS, FORCED, CHECKOUT = "ours", "ours:", "ours@"
UNSHARED = "unshared"
PEERS: dict[str, Callable[[Inputs], list[Runner]]] = {
    "fa3": fa3_runners,
    "triton": lambda inputs: [triton_runner(inputs)],
    "flashmla": lambda inputs: [flashmla_runner(inputs)],
}
TRITON_PROCESSES = 8


def runners(contender: str, inputs: Inputs, method: Method) -> list[Runner]:
    """A runner for each setting, of which the fastest counts."""
    if contender in PEERS:
        return PEERS[contender](inputs)
    package = _package(contender)
    plan = our_plan(_as_forced(inputs.case, contender), inputs.device, method, package)
    return [our_runner(inputs, plan, package)]


def entered(case: Case, contenders: Sequence[str]) -> list[str]:
    """Those of `contenders` that have a kernel for `case`."""
    layer = case.layer
    lacks = {
        "fa3": (layer.sinks and case.kv == "fp16")
        or (layer.head_size > 256 and not layer.latent)
        or (layer.latent and case.dtype.itemsize == 1)
        or case.kv_dtype != case.dtype,
        "triton": layer.value_size != layer.head_size or case.kv == "int_k8v4",
        "flashmla": not layer.latent or case.kv == "fp8_e4m3",
    }
    return [name for name in contenders if not lacks.get(name)]


def precompile(entries: Mapping[Case, Sequence[str]], method: Method, device: torch.device) -> None:
    """Fill the on-disk kernel caches in parallel. A failure shows again when its case is timed."""
    if device.type != "cuda":
        return
    cores = len(os.sched_getaffinity(0))
    pairs = [(case, name) for case, contenders in entries.items() for name in contenders]
    # Neighbours often need the same kernel, and would compile it twice at the same time.
    random.Random(0).shuffle(pairs)
    ours = {
        (name, problem_of(case), method.limits(case).query_len): (_as_forced(case, name), name)
        for case, name in pairs
        if name not in PEERS
    }.values()
    for_triton = [pair for pair in ours if pair[0].kernel == "triton"]
    for_triton += [(case, name) for case, name in pairs if name == "triton"]
    with ExitStack() as pools:
        # Triton's front end holds the interpreter lock, so it needs processes. Each has to import
        # vLLM first, which a handful of cases would not repay.
        if len(for_triton) > TRITON_PROCESSES:
            spawn = multiprocessing.get_context("spawn")
            processes = ProcessPoolExecutor(min(cores, TRITON_PROCESSES), spawn)
            pools.enter_context(processes)
            for case, name in for_triton:
                processes.submit(_compile, case, name, method, device)
        threads = pools.enter_context(ThreadPoolExecutor(cores))
        for case, name in ours:
            if case.kernel != "triton":
                threads.submit(_compile, case, name, method, device)
        for name in sorted({name for _, name in pairs} & _PEER_MODULES.keys()):
            with suppress(Exception):  # paid for while the pools work
                importlib.import_module(_PEER_MODULES[name])


_PEER_MODULES = {
    "fa3": "vllm.vllm_flash_attn",
    "triton": "vllm.v1.attention.ops.triton_unified_attention",
}


def _compile(case: Case, contender: str, method: Method, device: torch.device) -> None:
    torch.cuda.set_device(device)
    if contender in PEERS:
        for runner in PEERS[contender](build_inputs(case, device, sets=1)):
            runner.attend(0)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    else:
        our_plan(case, device, method, _package(contender))


def _package(contender: str) -> ModuleType:
    if contender.startswith(CHECKOUT):
        return load_checkout(Path(contender.removeprefix(CHECKOUT)))
    return attn_backend


def _as_forced(case: Case, contender: str) -> Case:
    if contender == UNSHARED:
        return replace(case, share_prefixes=False)
    if contender.startswith(FORCED):
        return replace(case, kernel=contender.removeprefix(FORCED))
    return case
