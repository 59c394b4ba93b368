"""Compact and e5m2 caches on our GPU kernels, compiled and under CUDA graphs."""

import pytest

from tests.engine import test_caches_on_cpu as on_cpu
from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job
from tests.engine.test_features_on_gpu import on_gpu, worker

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu


def stored_as(name):
    job = Job(name, on_cpu.SMALL.model, on_cpu.SMALL.requests, {"kv_cache_dtype": name}, rounds=2)
    return on_gpu(job)


@for_jobs(stored_as("int_k8v4"), *(slow(stored_as(name)) for name in (*on_cpu.ERRORS, "fp8_e5m2")))
def test_a_cache_costs_about_what_its_rounding_does_on_the_cpu(results, job):
    """bfloat16 rounds to other codes than float32 does, so only the sizes of the errors agree."""
    name = job.settings["kv_cache_dtype"]
    errors = results.errors(job)
    print(f"{job}: {errors}")
    assert errors.overall < {"int4_per_token_head": 0.25, "int8_per_token_head": 0.04}.get(
        name, 0.1
    )
    assert "slower" not in results.log(job)
    assert ("FULL", "decode") in worker(results, job).steps
    assert worker(results, job).compiles_at_end == worker(results, job).compiles_at_start


@for_jobs(*(slow(on_cpu.exchange(name)) for name in on_cpu.ERRORS))
def test_each_backend_reads_the_pages_that_the_other_wrote_on_the_card(results, job):
    """In float16, stock's int4 reader is itself up to 0.005 from what the pages hold."""
    int4 = job.settings["kv_cache_dtype"] == "int4_per_token_head"
    on_cpu.assert_pages_are_shared(results, job, between_readers=0.006 if int4 else 0.005)
