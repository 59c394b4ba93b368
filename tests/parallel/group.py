"""Run scenarios in a group of real processes, which talk through gloo on the loopback device."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_TRANSFER_TIMEOUT = timedelta(seconds=90)
_GROUP_TIMEOUT_S = 600


def assert_passed(scenario, ranks, kind, module="tests.parallel.scenarios"):
    """`kind` is a key of the module's SCENARIOS."""
    __tracebackhide__ = True
    reports = [each.get(scenario, "did not finish") for each in outcomes(ranks, kind, module)]
    assert not any(reports), "\n".join(
        f"rank {i}: {text}" for i, text in enumerate(reports) if text
    )


def torchrun(root, *arguments):
    """The output of two processes on the CPU."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(root)}
    return subprocess.check_output(
        [*command, "--local-addr=127.0.0.1", "--nproc-per-node=2", *arguments],
        env=os.environ | environment,
        text=True,
        timeout=240,
    )


@cache
def outcomes(ranks, kind, module):
    """For each rank, the traceback of each scenario that it finished; empty for one that passed."""
    # A fork server imports torch once for all groups, but CUDA may not survive its fork.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "attn_backend.parallel"])
    context = multiprocessing.get_context("spawn" if kind == "cuda" else "forkserver")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_run, args=(rank, ranks, kind, module, folder))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _GROUP_TIMEOUT_S
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        files = [folder / f"{rank}.json" for rank in range(ranks)]
        return [json.loads(file.read_text()) if file.exists() else {} for file in files]


def _run(rank, ranks, kind, module, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, _TRANSFER_TIMEOUT, world_size=ranks, rank=rank)
    finished = {}
    for name, scenario in import_module(module).SCENARIOS[kind].items():
        try:
            scenario()
            finished[name] = ""
        except (Exception, pytest.fail.Exception):
            finished[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(finished))
        dist.barrier()
    dist.destroy_process_group()
