"""A short set of the CPU's engine tests, on the real vLLM 0.34."""

from dataclasses import replace

from tests.engine import yarn_jobs
from tests.engine.harness import for_jobs, slow
from tests.engine.mla_jobs import DEEPSEEK
from tests.engine.releases import V0_34 as RELEASE
from tests.engine.test_features_on_cpu import EXACT, on_cpu
from tests.engine.test_on_cpu import CHUNK, JOB_SECONDS, SERVER
from tests.engine.test_vllm_0_19 import SINKS

__all__ = ["JOB_SECONDS", "RELEASE"]

pytestmark = RELEASE.needed


def check_hooks(worker):
    from attn_backend.integrations.vllm import versions

    assert versions.installed().startswith("0.34.")
    assert (changed := versions.incompatibility(selected=True)) is None, changed


@for_jobs(replace(SINKS, imitated_graphs="FULL_DECODE_ONLY", probes=(check_hooks,)))
def test_chunks_cached_prefixes_and_graphs_give_transformers_tokens(results, job):
    outcome = results.outcome(job)
    assert results.shortfalls(job).max() == 0
    assert {("NONE", "mixed"), ("FULL", "decode")} <= outcome.workers[0].steps.keys()
    assert outcome.completions[-1].cached_tokens >= CHUNK


@for_jobs(DEEPSEEK, on_cpu(yarn_jobs.CROWDED))
def test_logprobs_equal_transformers_at_each_requests_factor(results, job):
    assert results.errors(job).worst_request < EXACT


@for_jobs(slow(replace(SERVER, model="qwen3")))
def test_the_server_takes_our_flag_and_answers_a_bad_factor_with_400(results, job):
    assert results.shortfalls(job).max() == 0
    assert all("answered 400" in each for each in results.outcome(job).rejections)
