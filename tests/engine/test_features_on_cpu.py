"""Kinds of model, scale factors and serving features, through the real engine in float32."""

from dataclasses import replace

from tests.emulator import needs_emulator
from tests.engine import scenarios
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import VOCABULARY, Job, seeded_requests, with_factors
from tests.engine.test_on_cpu import JOB_SECONDS, LAUNCH, SEEDED

__all__ = ["JOB_SECONDS", "LAUNCH"]

EXACT = 1e-3


def on_cpu(job, **fields):
    return replace(job, settings=SEEDED | job.settings, **fields)


def worker(results, job):
    return results.outcome(job).workers[0]


KINDS = {job.name: on_cpu(scenarios.scaled(job)) for job in scenarios.KINDS}
KINDS["lfm2"] = replace(KINDS["lfm2"], probes=("probe_convolve_in_torch",))
KINDS["gemma2"] = replace(KINDS["gemma2"], probes=("probe_other_masks",))
QUICK_KINDS = ("qwen3", "bloom", "gemma3-images", "gemma4", "llama4", "bert", "whisper")


def kind(name):
    return KINDS[name] if name in QUICK_KINDS else slow(KINDS[name])


@for_jobs(*map(kind, KINDS))
def test_a_batch_with_three_factors_matches_three_runs_of_transformers(results, job):
    errors = results.errors(job)
    without = results.errors(job, requests=scenarios.unscaled(job))
    print(f"{job}: {errors}; {without} against transformers with no factor")
    assert errors.worst_request < EXACT
    assert without.overall > 100 * errors.overall


@for_jobs(*map(kind, ("qwen3", "bloom", "gemma2", "gemma3-images", "gemma4", "llama4")))
def test_each_cache_layout_was_in_force(results, job):
    assert worker(results, job).cache_layout == job.environment["VLLM_KV_CACHE_LAYOUT"]


@for_jobs(kind("gemma3-images"))
def test_a_prefix_hit_may_end_within_an_image(results, job):
    again = results.outcome(job).completions[-1]
    assert again.prompt[again.cached_tokens - 1 :][:3] == (VOCABULARY - 1,) * 3
    assert results.errors(job).worst_request < EXACT


SHAPES = {
    "bloom": [80, 80, 16],
    "qwen3": [96, 96, 16],
    "gemma4": [512, 512, 16],
    "mimo": [192, 128, 16],
    "lfm2": [64, 64, 528],
}


@for_jobs(*map(kind, SHAPES))
def test_unusual_heads_and_pages_reached_our_layers(results, job):
    assert SHAPES[job.name] in worker(results, job).problems


@for_jobs(kind("gemma2"))
def test_a_drafter_may_drop_the_causal_mask_but_no_request_may_choose(results, job):
    events = worker(results, job).events
    assert events == {"window (47, 47)": 1, "window (-1, -1)": 1, "refused flags": 2}


ON_AMD = [
    replace(KINDS[name], name=f"{name}-on-gfx942", imitated_card="gfx942")
    for name in ("gemma3-images", "llama4", "bert", "whisper")
]


@for_jobs(*map(slow, ON_AMD))
def test_the_triton_family_serves_these_kinds_as_on_an_amd_card(results, job):
    """Unlike the `torch` family, it keeps addresses, so a tensor freed too soon would show."""
    assert "with its triton kernels on MI300X" in results.log(job)
    assert results.errors(job).worst_request < EXACT


def emulated(job):
    settings = job.settings | {"dtype": "float16"}
    return slow(replace(job, name=f"{job}-on-sm_90", settings=settings, emulated_card="sm_90"))


@needs_emulator
@for_jobs(emulated(KINDS["qwen3"]), emulated(KINDS["gemma4"]))
def test_hoppers_kernels_serve_unusual_heads_in_the_emulator(results, job):
    errors = results.errors(job)
    print(f"{job}: {errors}")
    assert "with its hopper kernels" in results.log(job) and "slower" not in results.log(job)
    assert errors.worst_request < 0.01  # float16


SHARED = scenarios.sharing(
    "shared", "qwen3", 2, 8, 192, 256, **SEEDED | {"dtype": "float16", "max_model_len": 512}
)
SHARED = replace(SHARED, emulated_card="sm_90", peer=replace(SHARED.peer, emulated_card="sm_90"))


@needs_emulator
@for_jobs(slow(SHARED))
def test_shared_prefixes_are_read_once_unless_that_is_turned_off(results, job):
    print(f"{job}: {results.errors(job)}; saved {results.savings(job)}")
    assert max(results.savings(job)) > 75
    assert not results.savings(job.peer)
    assert results.errors(job).worst_request < 0.01  # float16
    assert results.distance(job, job.peer) < 0.01
    assert worker(results, job).events["fused writes"] > 0


PREFIXES = on_cpu(scenarios.PREFIXES)


@for_jobs(PREFIXES)
def test_prefixes_are_shared_only_under_equal_factors_and_salts(results, job):
    completions = results.outcome(job).completions
    assert [completion.cached_tokens > 0 for completion in completions] == scenarios.HITS
    assert results.errors(job).worst_request < EXACT


@for_jobs(PREFIXES)
def test_a_bad_factor_refuses_that_request_alone(results, job):
    rejections = results.outcome(job).rejections
    for factor, rejection in zip(scenarios.BAD_FACTORS, rejections, strict=True):
        assert "softmax_scale_factor must be a number" in rejection
        assert repr(factor) in rejection


@for_jobs(on_cpu(scenarios.CROWDED))
def test_factors_outlast_preemption_and_reused_slots(results, job):
    assert worker(results, job).preemptions > 0
    assert results.errors(job).worst_request < EXACT


SHARED_WITH_TRITON = Job(
    "windows-on-triton",
    "gemma2",
    seeded_requests([(5, 2)]),
    {"attention_config": {"backend_per_kind": {"sliding_window": "TRITON_ATTN"}}},
    rejected=with_factors(seeded_requests([(5, 2)])),
)


@for_jobs(slow(on_cpu(SHARED_WITH_TRITON)))
def test_a_factor_is_refused_if_some_layer_has_another_backend(results, job):
    assert "runs on TRITON_ATTN" in results.outcome(job).rejections[0]
    assert results.shortfalls(job).max() == 0


@for_jobs(on_cpu(scenarios.scaled(scenarios.HEAD_SCALES), imitated_fp8_products=True))
def test_fp8_scales_per_head_cost_only_their_rounding(results, job):
    alike, unrounded = results.errors(job, fp8_reference="qkv"), results.errors(job)
    print(f"{job}: {alike} when rounded alike; {unrounded} otherwise")
    assert alike.overall < unrounded.overall / 4
    assert worker(results, job).quantised_queries


@for_jobs(on_cpu(scenarios.RELOADED))
def test_reloaded_weights_bring_their_own_sinks(results, job):
    assert results.errors(job).worst_request < EXACT


SELF_DRAFTED = on_cpu(
    scenarios.SELF_DRAFTED, imitated_graphs="FULL_DECODE_ONLY", probes=("probe_count_drafts",)
)


@for_jobs(SELF_DRAFTED)
def test_the_fused_draft_loop_plans_each_of_its_steps_inside_its_graph(results, job):
    report = worker(results, job)
    assert results.shortfalls(job).max() == 0
    assert ("FULL", "verify") in report.steps
    assert report.events["fused draft graphs"] > 0
    assert report.events["rejected drafts"] == 0


DFLASH = on_cpu(scenarios.DFLASH)


@for_jobs(
    replace(DFLASH, imitated_graphs="FULL_DECODE_ONLY"), slow(replace(DFLASH, name="dflash-eager"))
)
def test_a_dflash_drafter_sees_its_whole_block(results, job):
    events = worker(results, job).events
    assert events["drafter on ATTN_BACKEND"] == 2
    assert ("draft graphs" in events) == bool(job.imitated_graphs)
    assert results.shortfalls(job).max() == 0
    gaps, if_causal = (results.draft_shortfalls(job, causal=causal) for causal in (False, True))
    print(f"{job}: {len(gaps)} drafts; a causal reference is off by {if_causal.mean():.3f}")
    assert gaps.max() < EXACT
    assert if_causal.mean() > 0.05


INVARIANT = on_cpu(scenarios.INVARIANT, probes=("probe_multiply_row_by_row",))


@for_jobs(slow(replace(INVARIANT, name="batch-variant", environment={})))
def test_without_batch_invariance_the_same_request_gets_other_bits(results, job):
    alone, *_, among_others = results.outcome(job).completions
    assert alone.logprobs != among_others.logprobs


@for_jobs(INVARIANT)
def test_batch_invariant_bits_depend_on_neither_neighbours_nor_chunks(results, job):
    alone, *_, among_others = results.outcome(job).completions
    assert alone.logprobs == among_others.logprobs
    assert results.errors(job).worst_request < EXACT


MICROBATCHES = Job(
    "microbatches",
    "qwen3",
    with_factors(scenarios.TEXTS),
    probes=("probe_imitate_microbatches",),
)


@for_jobs(on_cpu(MICROBATCHES))
def test_two_microbatches_keep_their_own_plans_and_factors(results, job):
    events = worker(results, job).events
    assert events["split steps"] > 0
    assert events["requests with keys but no queries"] > 0
    assert results.errors(job).worst_request < EXACT


DATA_PARALLEL = replace(
    scenarios.DATA_PARALLEL,
    settings=scenarios.DATA_PARALLEL.settings
    | {"worker_extension_cls": "tests.engine.expert_exchange.Extension"},
    # vLLM gives each rank a NUMA node of its own, unless this is set to anything.
    environment=scenarios.DATA_PARALLEL.environment | {"VLLM_CPU_SIM_MULTI_NUMA": "0"},
)


@for_jobs(slow(on_cpu(DATA_PARALLEL)))
def test_a_data_parallel_rank_can_idle(results, job):
    assert results.shortfalls(job).max() == 0


@for_jobs(slow(on_cpu(scenarios.CONNECTED)))
def test_a_kv_connector_stores_and_restores_pages(results, job):
    assert results.outcome(job).completions[-1].cached_tokens > 0
    assert results.errors(job).worst_request < EXACT
