"""Decode context parallelism on two GPUs, over NCCL and under CUDA graphs."""

from dataclasses import replace

import pytest
import torch

from tests.engine.gpu_modes import JOB_SECONDS
from tests.engine.harness import for_jobs
from tests.engine.mla_jobs import DEEPSEEK, GRANITE, TWO_RANKS, on_gpu, variant

__all__ = ["JOB_SECONDS"]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]

MARGIN = 2.0  # A few dozen tokens, so the errors of two sound kernels agree only roughly.

ONE_RANK = [on_gpu(job) for job in (GRANITE, DEEPSEEK)]
SHARDED = [
    replace(variant(f"{job}-{way}", job, **TWO_RANKS, dcp_comm_backend=way), peer=job, alone=True)
    for job in ONE_RANK
    for way in ("ag_rs", "a2a")
]


@for_jobs(*SHARDED)
def test_logprobs_are_as_close_to_transformers_as_one_ranks(results, job):
    assert results.errors(job).overall <= MARGIN * results.errors(job.peer).overall
    for worker in results.outcome(job).workers:
        assert ("FULL", "decode") in worker.steps
        assert worker.compiles_at_end == worker.compiles_at_start
