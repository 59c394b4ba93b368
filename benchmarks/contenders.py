"""The contenders by name, and the work that readies them before the first case."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch

from benchmarks.cases import Case
from benchmarks.inputs import Inputs, build_inputs
from benchmarks.peers import fa3_runners, flashmla_runner, triton_runner
from benchmarks.runner import Runner, our_plan, our_runner

CONTENDERS: dict[str, Callable[[Inputs], list[Runner]]] = {
    "ours": lambda inputs: [our_runner(inputs)],
    "fa3": fa3_runners,
    "triton": lambda inputs: [triton_runner(inputs)],
    "flashmla": lambda inputs: [flashmla_runner(inputs)],
}
"""Each gives a runner per setting, of which the fastest counts."""

TRITON_PROCESSES = 8


def entered(case: Case, contenders: Sequence[str]) -> list[str]:
    """Those of `contenders` that have a kernel for `case`."""
    layer = case.layer
    lacks = {
        "fa3": (layer.sinks and case.kv == "fp16") or (layer.head_size > 256 and not layer.latent),
        "triton": layer.value_size != layer.head_size,
        "flashmla": not layer.latent,
    }
    return [name for name in contenders if not lacks.get(name)]


def precompile(cases: Sequence[Case], contenders: Sequence[str], device: torch.device) -> None:
    """Fill the on-disk kernel caches in parallel. A failure shows again when its case is timed."""
    cores = os.cpu_count() or 1
    for_triton = [case for case in cases if "triton" in entered(case, contenders)]
    with ExitStack() as pools:
        # Triton's front end holds the interpreter lock, so it needs processes. Each has to import
        # vLLM first, which a handful of cases would not repay.
        if device.type == "cuda" and len(for_triton) > TRITON_PROCESSES:
            spawn = multiprocessing.get_context("spawn")
            processes = ProcessPoolExecutor(min(cores, TRITON_PROCESSES), spawn)
            pools.enter_context(processes)
            for case in for_triton:
                processes.submit(_compile_triton, case, device)
        if "ours" in contenders:
            threads = pools.enter_context(ThreadPoolExecutor(cores))
            for case in cases:
                threads.submit(_compile_ours, case, device)
        if for_triton:
            with suppress(Exception):  # paid for while the pools work
                importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")


def _compile_ours(case: Case, device: torch.device) -> None:
    our_plan(case, device)


def _compile_triton(case: Case, device: torch.device) -> None:
    triton_runner(build_inputs(case, device, sets=1)).attend(0)
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
