"""Decode context parallelism in the real engine, over gloo, against transformers."""

from dataclasses import replace

import pytest

from tests.engine.harness import for_jobs
from tests.engine.mla_jobs import DEEPSEEK, GRANITE, MOST_VERIFY_STEPS, TWO_RANKS, drafted, variant

LAUNCH = "cpu"
JOB_SECONDS = 900
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # Spawned workers would each import vLLM.


def sharded(job, **settings):
    return replace(variant(f"sharded-{job}", job, **TWO_RANKS, **settings), environment=FORKED)


SINKS = replace(sharded(GRANITE), rounds=2)
LATENT = sharded(DEEPSEEK, cp_kv_cache_interleave_size=4)
DRAFTS = [
    drafted(job, draft_decode_context_parallel_size=1)
    for job in (variant("whole-pages", SINKS, cp_kv_cache_interleave_size=16), LATENT)
]
SHARDED_DRAFTER = drafted(SINKS)
FP8 = [variant(f"{job}-fp8", job, kv_cache_dtype="fp8") for job in (SINKS, LATENT)]
ALL_TO_ALL = variant("sharded-all-to-all", SINKS, dcp_comm_backend="a2a")


@for_jobs(SINKS, LATENT, pytest.param(ALL_TO_ALL, marks=pytest.mark.exhaustive))
def test_logprobs_equal_transformers(results, job):
    assert results.errors(job).worst_request < 1e-3
    for worker in results.outcome(job).workers:
        assert "context_parallel.group" in worker.plugin_modules
        assert {("NONE", "mixed"), ("NONE", "decode")} <= worker.steps.keys()


@pytest.mark.exhaustive
@for_jobs(*DRAFTS)
def test_drafts_give_transformers_tokens_under_graphs(results, job):
    assert results.shortfalls(job).max() == 0
    assert 0 < results.outcome(job).workers[0].steps["FULL", "verify"] <= MOST_VERIFY_STEPS


@pytest.mark.exhaustive
@for_jobs(SHARDED_DRAFTER)
def test_a_draft_model_that_would_misread_its_shard_is_refused(results, job):
    assert 'add "draft_decode_context_parallel_size": 1' in results.result(job)


@pytest.mark.exhaustive
@for_jobs(*FP8)
def test_an_fp8_cache_costs_only_its_rounding(results, job):
    errors = results.errors(job)
    print(f"{job}: {errors}")
    assert 1e-3 < errors.overall < 0.15
