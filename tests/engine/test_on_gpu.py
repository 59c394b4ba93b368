"""The real engine on our GPU kernels, under CUDA graphs, against transformers and FlashAttention.

Every engine scores the same seeded text, so their errors differ only by their attention.
"""

from dataclasses import replace

import pytest

from tests.engine import scenarios, soak
from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH, SHARING, breakable, compiled, uncompiled
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import HOOK_MODULES, Job, Soak, seeded_requests

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu

# Two sound kernels round differently, so their errors agree only statistically.
OVERALL_MARGIN, WORST_REQUEST_MARGIN = 1.15, 1.5
# Twelve requests for eight places, ending at different times, so that prompts join running decodes.
SHAPES = [
    *[(1, 40), (7, 24), (125, 16), (300, 48), (33, 20), (129, 28)],
    *[(1200, 36), (517, 12), (256, 32), (700, 24), (16, 16), (450, 44)],
]
SETTINGS = {
    "attention_backend": "attn_backend",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 384,
}
CACHES = {"bf16": "auto", "fp8": "fp8"}
PREFILL_TOKENS = (8, 96, 384)


def scored(name, model, cache, settings, **fields):
    return Job(
        f"{model}-{cache}-{name}",
        model,
        seeded_requests(SHAPES, forced=True),
        SETTINGS | {"kv_cache_dtype": CACHES[cache]} | settings,
        rounds=2,
        **fields,
    )


EAGER = SHARING | {"enforce_eager": True}
PEERS = {
    (model, cache): scored("flash", model, cache, EAGER | {"attention_backend": "flash_attn"})
    for model in ("gpt-oss", "llama")
    for cache in CACHES
}


def ours(name, *case, settings=SHARING, **fields):
    return compiled(scored(name, *case, settings, peer=PEERS[case], **fields), PREFILL_TOKENS)


COMPILED = [ours("compiled", *case) for case in PEERS]
# Unless its size is given, the cache is reserved address space, in which a read of a page that no
# request owns can fault. vLLM sizes it from the whole card's free memory, so this job runs alone.
RESERVED = ours("reserved", "gpt-oss", "bf16", settings={"gpu_memory_utilization": 0.3}, alone=True)
BREAKABLE = breakable(ours("breakable", "llama", "fp8"))
ON_AMPERE = ours("ampere", "gpt-oss", "fp8", environment={"ATTN_BACKEND_KERNEL": "ampere"})
PIECEWISE = [*COMPILED, RESERVED, BREAKABLE, ON_AMPERE]
FULL = [
    job if case in [("gpt-oss", "fp8"), ("llama", "bf16")] else slow(job)
    for case in PEERS
    for job in [uncompiled(ours("full", *case), "FULL")]
]
FAULTS = [
    scored(f"without-{name}", *case, EAGER, dropped=name, peer=PEERS[case])
    for case in [("gpt-oss", "bf16")]
    for name in ("sinks", "sliding_window")
]
SERVER = replace(
    COMPILED[0],
    name="server",
    model="llama",
    requests=seeded_requests(SHAPES[:6] + SHAPES[-4:]),
    rounds=1,
    environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    served=True,
    peer=None,
)
SOAK = compiled(
    soak.soaked(Soak(2000, 1500, 100), SETTINGS | SHARING, clients=64, pages=600), (64, 256, 512)
)
COMPACT = SETTINGS | SHARING | {"kv_cache_dtype": "int_k8v4"}
YARN_SOAK = compiled(
    soak.soaked(Soak(2000, 1500, 100, (2, 4)), COMPACT, 64, 900, "soak-yarn", "short-qwen3-128"),
    (64, 256, 512),
)


def sharing(model, cache):
    settings = SETTINGS | SHARING | {"kv_cache_dtype": CACHES[cache], "max_model_len": 4096}
    job = scenarios.sharing(f"{model}-{cache}-shared", model, 2, 32, 1024, 1536, **settings)
    peer = replace(job.peer, settings=job.peer.settings | EAGER)
    return compiled(replace(job, peer=peer), PREFILL_TOKENS)


SHARED = [sharing("llama", "bf16"), sharing("gpt-oss", "fp8")]


def as_close_as_its_peer(results, job):
    errors = results.errors(job)
    print(f"\n{job}: {errors}")
    theirs = results.errors(job.peer)
    print(f"{job.peer}: {theirs}")
    return (
        errors.overall <= OVERALL_MARGIN * theirs.overall
        and errors.worst_request <= WORST_REQUEST_MARGIN * theirs.worst_request
    )


def steps(results, job):
    (worker,) = results.outcome(job).workers
    return worker.steps.keys()


@for_jobs(*PIECEWISE, *FULL)
def test_logprobs_are_as_close_to_transformers_as_flash_attentions(results, job):
    assert as_close_as_its_peer(results, job)


@for_jobs(*SHARED)
def test_shared_prefixes_change_logprobs_only_by_rounding(results, job):
    distance, rounding = results.distance(job, job.peer), results.errors(job.peer).overall
    print(f"\n{job}: {distance:.5f} from sharing off, which is {rounding:.5f} from transformers")
    assert distance < 1.5 * rounding
    assert max(results.savings(job)) > 90
    assert not results.savings(job.peer)
    assert results.outcome(job.peer).workers[0].events["fused writes"] > 0
    assert steps(results, job) >= {("FULL", "decode"), ("PIECEWISE", "mixed")}


@for_jobs(*FAULTS)
def test_that_comparison_fails_when_a_feature_is_dropped(results, job):
    assert not as_close_as_its_peer(results, job)


@for_jobs(*PIECEWISE)
def test_both_kinds_of_graph_are_replayed(results, job):
    assert steps(results, job) >= {("FULL", "decode"), ("PIECEWISE", "mixed")}
    (worker,) = results.outcome(job).workers
    assert (worker.compiled, worker.extensible_cache) == (job.compiled, job is RESERVED)


@for_jobs(BREAKABLE, ON_AMPERE, *COMPILED[1::2])
def test_q_is_quantised_only_for_hopper(results, job):
    (worker,) = results.outcome(job).workers
    assert worker.quantised_queries == ("with its hopper kernels" in results.log(job))


@for_jobs(*COMPILED[:2])
def test_hopper_overlaps_rope_unless_q_is_quantised(results, job):
    log, is_plain = results.log(job), job.settings["kv_cache_dtype"] == "auto"
    if "with its hopper kernels" not in log:
        pytest.skip("another family may quantise q or not")
    assert ("overlaps this model's RoPE" in log) == is_plain


@for_jobs(*FULL)
def test_full_graphs_replay_mixed_batches(results, job):
    assert steps(results, job) >= {("FULL", "decode"), ("FULL", "mixed")}


@for_jobs(*PIECEWISE, *FULL)
def test_the_second_round_hits_the_prefix_cache(results, job):
    assert results.outcome(job).completions[-1].cached_tokens > 0


@for_jobs(*PIECEWISE, *FULL)
def test_nothing_compiles_after_warm_up(results, job):
    (worker,) = results.outcome(job).workers
    assert worker.compiles_at_end == worker.compiles_at_start > 0


@for_jobs(*PEERS.values())
def test_another_backend_runs_without_loading_ours(results, job):
    (worker,) = results.outcome(job).workers
    assert (set(worker.plugin_modules), worker.compiles_at_end) == (HOOK_MODULES, 0)


@for_jobs(SERVER)
def test_the_server_answers_concurrent_requests(results, job):
    """In bfloat16 a near tie can go either way, so a token need only be nearly the best."""
    shortfalls = results.shortfalls(job)
    print(f"\n{job}: {(shortfalls == 0).sum()} of {len(shortfalls)} tokens are transformers' own")
    print(f"{job}: the worst falls short by {shortfalls.max():.4f}")
    assert shortfalls.max() < 0.25
    assert "attn_backend serves this model with its" in results.log(job)


@for_jobs(SOAK, YARN_SOAK)
def test_a_busy_server_stays_finite_and_steady(results, job):
    report = results.outcome(job)
    assert report.at_start.compiles > 0
    soak.assert_steady(report)
    if job is YARN_SOAK:  # In gpt-oss's, the cache has room for few requests at once.
        assert "shared prefixes saved" in results.log(job)
        assert "uses the slower" not in results.log(job)
