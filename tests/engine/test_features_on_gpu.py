"""Kinds of model, scale factors and serving features, on our GPU kernels under CUDA graphs."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from tests.engine import scenarios
from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH, SHARING, breakable, compiled, uncompiled
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job, seeded_requests, with_factors
from tests.engine.test_on_gpu import EAGER, SETTINGS

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu

# A few dozen tokens, so the errors of two sound kernels agree only roughly.
MARGIN = 2.0
NEAR_TIE = 0.25
"""In bfloat16, how far a greedy token's log-probability may fall below transformers' best."""
SMALL = SETTINGS | {"max_model_len": 512, "max_num_batched_tokens": 96}
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def on_gpu(job, name=None, mode="FULL_AND_PIECEWISE", **settings):
    settings = SMALL | SHARING | job.settings | settings
    return compiled(replace(job, name=name or job.name, settings=settings), cudagraph_mode=mode)


def with_peer(job, backend=None):
    """The peer has no factors and keeps its own cache layout, but scores the same text."""
    backend = backend or ("triton_attn_diffkv" if job.model == "mimo" else "triton_attn")
    peer = Job(
        f"{job}-on-{backend}",
        job.model,
        scenarios.unscaled(job),
        job.settings | EAGER | {"attention_backend": backend, "compilation_config": {"mode": 0}},
    )
    return replace(job, peer=peer)


def as_close_as_its_peer(results, job):
    ours, theirs = results.errors(job), results.errors(job.peer)
    print(f"\n{job}: {ours}\n{job.peer}: {theirs}")
    return ours.overall <= MARGIN * theirs.overall


def worker(results, job):
    return results.outcome(job).workers[0]


FAST_PREFILL = scenarios.scaled(scenarios.GEMMA4)
KINDS = {
    job.name: with_peer(on_gpu(scenarios.scaled(job), kv_sharing_fast_prefill=False))
    for job in scenarios.KINDS
}
KINDS |= {
    job.name: replace(job, peer=KINDS["gemma4"].peer)
    for job in (
        on_gpu(FAST_PREFILL, "fast-prefill"),
        uncompiled(on_gpu(FAST_PREFILL, "fast-prefill-uncompiled"), "FULL_DECODE_ONLY"),
    )
}
QUICK_KINDS = ("gemma3-images", "gemma4", "fast-prefill", "llama4", "bert")


@for_jobs(*(job if name in QUICK_KINDS else slow(job) for name, job in KINDS.items()))
def test_a_batch_with_three_factors_is_as_close_to_transformers_as_triton(results, job):
    assert as_close_as_its_peer(results, job)
    assert worker(results, job).compiles_at_end == worker(results, job).compiles_at_start
    assert worker(results, job).compiled == job.compiled


@for_jobs(breakable(on_gpu(FAST_PREFILL, "fast-prefill-breakable")))
def test_fast_prefill_is_refused_under_breakable_graphs(results, job):
    assert "wrong logits with --kv-sharing-fast-prefill" in results.result(job)


GPT_OSS = Job("gpt-oss", "gpt-oss", with_factors(scenarios.TEXTS))
PREFIXES = slow(on_gpu(scenarios.PREFIXES))
SCALED = [
    on_gpu(GPT_OSS, "scaled-piecewise"),
    on_gpu(GPT_OSS, "scaled-full", "FULL"),
    slow(on_gpu(GPT_OSS, "scaled-fp8", kv_cache_dtype="fp8")),
    slow(on_gpu(scenarios.CROWDED)),
    PREFIXES,
]


@for_jobs(*SCALED)
def test_graphs_read_each_requests_factor(results, job):
    fp8 = ""
    if job.settings.get("kv_cache_dtype") == "fp8":
        fp8 = "qkv" if worker(results, job).quantised_queries else "kv"
    errors = results.errors(job, fp8_reference=fp8)
    without = results.errors(job, fp8_reference=fp8, requests=scenarios.unscaled(job))
    print(f"\n{job}: {errors}; {without} against transformers with no factor")
    assert errors.overall < without.overall / 2
    assert ("FULL", "decode") in worker(results, job).steps


@for_jobs(PREFIXES)
def test_prefixes_are_shared_only_under_equal_factors_and_salts(results, job):
    outcome = results.outcome(job)
    assert [completion.cached_tokens > 0 for completion in outcome.completions] == scenarios.HITS
    assert all(outcome.rejections)


# vLLM checks that sleep frees the card's memory, which another engine would upset.
SLEEPERS = [
    on_gpu(replace(GPT_OSS, sleep_level=1, alone=True), "slept", enable_sleep_mode=True),
    on_gpu(replace(scenarios.RELOADED, sleep_level=2, alone=True), enable_sleep_mode=True),
]


@pytest.mark.exhaustive
@for_jobs(*map(with_peer, SLEEPERS))
def test_sinks_are_right_after_sleep_and_reload(results, job):
    assert as_close_as_its_peer(results, job)


@for_jobs(with_peer(on_gpu(scenarios.HEAD_SCALES), "flash_attn"))
def test_fp8_scales_per_head_cost_no_more_than_in_flash_attention(results, job):
    assert as_close_as_its_peer(results, job)


@for_jobs(on_gpu(replace(scenarios.SELF_DRAFTED, probes=("probe_count_drafts",))))
def test_the_fused_draft_loop_plans_each_of_its_steps_inside_its_graph(results, job):
    report = worker(results, job)
    assert results.shortfalls(job).max() < NEAR_TIE
    assert ("FULL", "verify") in report.steps
    assert report.events["fused draft graphs"] > 0
    assert report.events["rejected drafts"] <= 9  # Three near ties. Wrong attention loses about 50.


DFLASH = on_gpu(scenarios.DFLASH)
DFLASH_BY_DEFAULT = breakable(on_gpu(scenarios.dflash_drafted("dflash-on-vllms-choice")))


@for_jobs(DFLASH, DFLASH_BY_DEFAULT)
def test_a_dflash_drafter_sees_its_whole_block(results, job):
    report = worker(results, job)
    gaps, if_causal = (results.draft_shortfalls(job, causal=causal) for causal in (False, True))
    print(f"\n{job}: drafts fall short by {gaps.mean():.4f}; by {if_causal.mean():.4f} if causal")
    assert results.shortfalls(job).max() < NEAR_TIE
    assert gaps.mean() < if_causal.mean() / 5
    assert ("drafter on ATTN_BACKEND" in report.events) == (job is DFLASH)
    assert ("FULL", "verify") in report.steps and report.events["draft graphs"] > 0
    assert report.compiles_at_end == report.compiles_at_start


@for_jobs(breakable(on_gpu(scenarios.INVARIANT)))
def test_batch_invariant_bits_depend_on_neither_neighbours_nor_chunks(results, job):
    alone, *_, among_others = results.outcome(job).completions
    assert alone.logprobs == among_others.logprobs


@for_jobs(slow(with_peer(on_gpu(scenarios.CONNECTED))))
def test_a_kv_connector_stores_and_restores_pages(results, job):
    assert results.outcome(job).completions[-1].cached_tokens > 0
    assert as_close_as_its_peer(results, job)


DATA_PARALLEL = on_gpu(replace(scenarios.DATA_PARALLEL, alone=True))
OVERLAPPED = on_gpu(
    replace(DATA_PARALLEL, requests=with_factors(seeded_requests([(150, 8)] * 9))),
    "dual-batch-overlap",
    enable_expert_parallel=True,
    enable_dbo=True,
    all2all_backend="deepep_low_latency",
    dbo_decode_token_threshold=2,
    dbo_prefill_token_threshold=16,
)
deep_ep = pytest.mark.skipif(find_spec("deep_ep") is None, reason="vLLM's overlap needs DeepEP")


@two_gpus
@for_jobs(DATA_PARALLEL, pytest.param(OVERLAPPED, marks=deep_ep))
def test_data_parallel_ranks_may_idle_or_overlap(results, job):
    assert results.shortfalls(job).max() < NEAR_TIE


def with_fp8_weights(name, fuses):
    quantisation = {"quant_method": "fp8", "activation_scheme": "static"}
    settings = SMALL | SHARING | {"hf_overrides": {"quantization_config": quantisation}}
    job = Job(name, "qwen3-fp8", scenarios.TEXTS, settings, probes=("probe_count_fusions",))
    return compiled(replace(job, checked=0), pass_config={"fuse_attn_quant": fuses})


FUSED_OUTPUT = replace(with_fp8_weights("fused", True), peer=with_fp8_weights("unfused", False))


@for_jobs(FUSED_OUTPUT)
def test_fuse_attn_quant_moves_the_outputs_quantisation_into_attention(results, job):
    """A value that skips bfloat16 can round to the other e4m3, and later layers round again."""
    assert [worker(results, each).events["fp8 outputs"] for each in (job, job.peer)] == [2, 0]
    print(f"\n{job}: {results.distance(job, job.peer):.4f} from the unfused engine")
    assert results.distance(job, job.peer) < 0.15
