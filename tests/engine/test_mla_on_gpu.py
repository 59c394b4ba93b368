"""A seeded DeepSeek-V3 with YaRN on our GPU kernels, under CUDA graphs, against transformers."""

from dataclasses import replace

import pytest

from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH, breakable
from tests.engine.harness import for_jobs, slow
from tests.engine.mla_jobs import MOST_VERIFY_STEPS, drafted, on_gpu, variant
from tests.engine.mla_probes import count_forms, count_kernels

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu

MARGIN = 2.0  # A few dozen tokens, so the errors of two sound kernels agree only roughly.
NEAR_TIE = 0.25

STOCK = replace(
    variant("mla-stock", breakable(on_gpu()), attention_backend=None),
    requests=tuple(replace(request, factor=None) for request in on_gpu().requests),
    probes=(count_kernels,),
)
OURS = replace(on_gpu(), probes=(count_forms, count_kernels), peer=STOCK)
INVARIANT = breakable(
    replace(OURS, name="mla-invariant", environment={"VLLM_BATCH_INVARIANT": "1"})
)
FP8_CACHE = variant("mla-fp8-cache", on_gpu(), kv_cache_dtype="fp8")
FP8_PREFILL = variant(
    "mla-fp8-prefill",
    breakable(FP8_CACHE),
    attention_config={"use_prefill_query_quantization": True},
)
FP8_WEIGHTS = replace(
    variant("mla-fp8-weights", breakable(on_gpu()), quantization="fp8_per_block"),
    peer=variant("mla-stock-fp8-weights", STOCK, quantization="fp8_per_block"),
)
DRAFTED = replace(drafted(on_gpu()), imitated_graphs=None)


def worker(results, job):
    return results.outcome(job).workers[0]


@for_jobs(OURS, slow(INVARIANT), slow(FP8_WEIGHTS))
def test_logprobs_are_as_close_to_transformers_as_stock_mlas(results, job):
    ours, theirs = results.errors(job), results.errors(job.peer)
    print(f"\n{job}: {ours}\n{job.peer}: {theirs}")
    assert ours.overall <= MARGIN * theirs.overall


@for_jobs(FP8_CACHE, FP8_PREFILL)
def test_fp8_costs_only_its_rounding(results, job):
    """On the CPU that is 0.02, and leaving out the requests' factors costs 0.09."""
    errors = results.errors(job)
    print(f"\n{job}: {errors}")
    assert errors.overall < 0.05
    assert "prefill unquantised" not in results.log(job)


@for_jobs(OURS)
def test_a_trace_shows_none_of_the_attention_kernels_that_stock_mla_runs(results, job):
    ours, theirs = worker(results, job).events, worker(results, job.peer).events
    assert {"latent and expanded", "2 chunks"} <= ours.keys()
    assert ours["our launches"] > theirs["our launches"] == 0
    assert not [name for name in ours if name.startswith("kernel ")]
    assert [name for name in theirs if name.startswith("kernel ")]


@for_jobs(OURS, FP8_CACHE, FP8_PREFILL)
def test_decodes_replay_graphs_and_nothing_compiles_after_warm_up(results, job):
    report = worker(results, job)
    assert ("FULL", "decode") in report.steps
    assert report.compiled == job.compiled
    assert report.compiles_at_end == report.compiles_at_start > 0


@for_jobs(DRAFTED)
def test_drafts_are_right_and_are_verified_under_graphs(results, job):
    assert results.shortfalls(job).max() < NEAR_TIE
    assert 0 < worker(results, job).steps["FULL", "verify"] <= MOST_VERIFY_STEPS
