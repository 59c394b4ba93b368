"""A seeded DeepSeek-V3.2 on our GPU kernels, under CUDA graphs, against transformers."""

from dataclasses import replace

import pytest

from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH
from tests.engine.harness import for_jobs, slow
from tests.engine.mla_jobs import on_gpu, variant
from tests.engine.test_sparse_on_cpu import SCORED

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu

BOUND = 0.15  # A key on the edge of the top-k may fall either way in bfloat16.
SPARSE = replace(
    variant("sparse", on_gpu(), block_size=64), model=SCORED.model, requests=SCORED.requests
)
AS_ON_AN_A100 = replace(SPARSE, name="sparse-ampere", environment={"ATTN_BACKEND_KERNEL": "ampere"})


@for_jobs(
    SPARSE,
    AS_ON_AN_A100,
    variant("sparse-ds", SPARSE, kv_cache_dtype="fp8_ds_mla"),
    slow(variant("sparse-e4m3", SPARSE, kv_cache_dtype="fp8")),
    slow(replace(SPARSE, name="sparse-glm", model="glm-5")),
)
def test_logprobs_are_close_to_transformers_and_decodes_replay_graphs(results, job):
    print(f"\n{job}: {(errors := results.errors(job))}")
    assert errors.overall < BOUND
    report = results.outcome(job).workers[0]
    assert ("FULL", "decode") in report.steps
    assert report.compiles_at_end == report.compiles_at_start > 0
