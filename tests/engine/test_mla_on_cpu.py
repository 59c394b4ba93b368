"""A seeded DeepSeek-V3 with YaRN in the real engine on the CPU, against transformers."""

from dataclasses import replace

import pytest

from tests.engine.harness import for_jobs
from tests.engine.mla_jobs import DEEPSEEK, DRAFTS, MOST_VERIFY_STEPS, SCORED, drafted, variant
from tests.engine.mla_probes import count_forms, keep_latent

LAUNCH = "cpu"
JOB_SECONDS = 900

DRAFTED = drafted(DEEPSEEK)
# The checkpoint has no MTP layer, so these drafts are random.
MTP = replace(
    variant(
        "mla-mtp",
        speculative_config=DRAFTS
        | {"method": "mtp", "draft_load_config": {"load_format": "dummy"}},
    ),
    requests=DRAFTED.requests,
    imitated_graphs="FULL_DECODE_ONLY",
)
FP8_CACHE = variant("mla-fp8-cache", kv_cache_dtype="fp8")
FP8_QUERIES = replace(
    variant("mla-fp8-queries", FP8_CACHE, additional_config={"fp8_mla_queries": True}),
    imitated_fp8_products=True,
    peer=FP8_CACHE,
)
NO_FP8_GAIN = variant("mla-no-fp8-gain", attention_config={"use_prefill_query_quantization": True})
FP8_PREFILL = replace(NO_FP8_GAIN, name="mla-fp8-prefill", imitated_fp8_products=True)
LATENT_ONLY = replace(variant("mla-latent-only"), probes=(keep_latent, count_forms))
OTHER_PREFILL = variant("mla-other-prefill", attention_config={"mla_prefill_backend": "FLASH_ATTN"})


def events(results, job):
    return results.outcome(job).workers[0].events


@for_jobs(DEEPSEEK)
def test_logprobs_equal_transformers_at_each_requests_factor(results, job):
    assert results.errors(job).worst_request < 1e-3
    unscaled = tuple(replace(request, factor=None) for request in SCORED)
    assert results.errors(job, requests=unscaled).overall > 0.05


@for_jobs(DEEPSEEK)
def test_steps_mix_both_forms_and_merge_several_chunks(results, job):
    expected = {"latent", "latent and expanded", "0 chunks", "1 chunks", "2 chunks"}
    assert expected <= events(results, job).keys()
    assert results.outcome(job).completions[-1].cached_tokens > 0


@for_jobs(DRAFTED)
def test_drafts_are_right_and_are_verified_under_graphs(results, job):
    assert results.shortfalls(job).max() == 0
    assert 0 < results.outcome(job).workers[0].steps["FULL", "verify"] <= MOST_VERIFY_STEPS


@pytest.mark.exhaustive
@for_jobs(MTP)
def test_rejected_mtp_drafts_leave_no_trace(results, job):
    assert results.shortfalls(job).max() == 0
    assert results.outcome(job).workers[0].steps["FULL", "verify"] > MOST_VERIFY_STEPS


@for_jobs(FP8_CACHE, pytest.param(FP8_PREFILL, marks=pytest.mark.exhaustive))
def test_fp8_costs_only_its_rounding(results, job):
    errors = results.errors(job)
    print(f"{job}: {errors}")
    assert 1e-3 < errors.overall < 0.04


@pytest.mark.exhaustive
@for_jobs(FP8_QUERIES)
def test_fp8_queries_cost_only_their_rounding(results, job):
    errors, before = results.errors(job), results.errors(job.peer)
    print(f"{job}: {errors}, and {before} with 16-bit queries")
    assert before.overall != errors.overall < 2 * before.overall


@for_jobs(NO_FP8_GAIN)
def test_prefill_is_not_quantised_for_a_family_that_would_convert_it_back(results, job):
    assert results.errors(job).worst_request < 1e-3
    assert results.log(job).count("leaves MLA's prefill unquantised") == 1


@pytest.mark.exhaustive
@for_jobs(LATENT_ONLY)
def test_a_layer_that_cannot_expand_prefills_on_the_latent_cache(results, job):
    assert events(results, job).keys() == {"latent"}
    assert results.errors(job).worst_request < 1e-3


@for_jobs(OTHER_PREFILL)
def test_another_prefill_backend_is_refused_at_start_up(results, job):
    assert "cannot serve MLA with mla_prefill_backend" in results.result(job)
