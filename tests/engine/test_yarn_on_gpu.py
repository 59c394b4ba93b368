"""YaRN for one request, on our GPU kernels, in vLLM's default mode: compiled, under CUDA graphs."""

from dataclasses import replace

import pytest

from tests.engine import yarn_jobs
from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH, breakable
from tests.engine.harness import for_jobs, slow
from tests.engine.test_features_on_gpu import NEAR_TIE, on_gpu, worker

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu

# vLLM has a Qwen3 of its own, and runs Qwen2 through transformers.
QWEN3, QWEN2 = on_gpu(yarn_jobs.QWEN3), on_gpu(yarn_jobs.mixed("qwen2"))


@for_jobs(
    QWEN3,
    QWEN2,
    slow(on_gpu(yarn_jobs.CROWDED)),
    slow(breakable(on_gpu(yarn_jobs.mixed("qwen3", "breakable")))),
)
def test_graphs_give_each_request_its_own_yarn(results, job):
    """In bfloat16, rounding costs far less than the wrong RoPE does."""
    errors, without = results.errors(job), results.errors(job, requests=yarn_jobs.native(job))
    print(f"\n{job}: {errors}; {without} against transformers with no YaRN")
    assert errors.worst_request < without.overall / 4
    report = worker(results, job)
    assert {("FULL", "decode"), ("PIECEWISE", "mixed")} <= report.steps.keys()
    assert report.compiled == job.compiled
    assert report.compiles_at_end == report.compiles_at_start


@for_jobs(QWEN3)
def test_prefixes_are_shared_only_under_equal_yarn_factors(results, job):
    repeats = results.outcome(job).completions[-len(yarn_jobs.HITS) :]
    assert [completion.cached_tokens > 0 for completion in repeats] == yarn_jobs.HITS


@for_jobs(on_gpu(replace(yarn_jobs.SELF_DRAFTED, probes=("probe_count_drafts",))))
def test_speculation_keeps_the_tokens_of_each_requests_yarn(results, job):
    report = worker(results, job)
    assert results.shortfalls(job).max() < NEAR_TIE
    assert ("FULL", "verify") in report.steps
    assert report.events["rejected drafts"] > 0
