"""The real engine on our GPU kernels, under CUDA graphs, against transformers and FlashAttention.

Every engine scores the same seeded text, so their errors differ only by their attention.
"""

import pytest

from tests.engine.harness import for_jobs
from tests.engine.jobs import HOOK_MODULES, Job, seeded_requests

pytestmark = pytest.mark.gpu

LAUNCH = "gpu"
JOB_SECONDS = 200
# Two sound kernels round differently, so their errors agree only statistically.
OVERALL_MARGIN, WORST_REQUEST_MARGIN = 1.15, 1.5
# Twelve requests for eight seats, ending at different times, so that prompts join running decodes.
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
# A cache of a fixed size lets engines share the card.
SHARING = {"kv_cache_memory_bytes": 2**29, "gpu_memory_utilization": 0.05}
# Piecewise graphs without torch.compile, which spares each engine a minute.
BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}


def graphs(mode):
    """Few sizes, so that most steps are padded."""
    config = {
        "mode": 0,
        "cudagraph_mode": mode,
        "prefill_cudagraph_capture_token_sizes": [8, 96, 384],
        "decode_cudagraph_capture_request_sizes": [2, 8],
    }
    return {"compilation_config": config}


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
# With vLLM's default memory settings an engine takes the whole card, and its cache is reserved
# address space, in which a read of a page that no request owns can fault.
PIECEWISE = [
    scored(
        "piecewise",
        *case,
        graphs("FULL_AND_PIECEWISE"),
        environment=BREAKABLE,
        alone=True,
        peer=peer,
    )
    for case, peer in PEERS.items()
]
FULL = [scored("full", *case, SHARING | graphs("FULL"), peer=peer) for case, peer in PEERS.items()]
FAULTS = [
    scored(f"without-{name}", *case, EAGER, dropped=name, peer=PEERS[case])
    for case in [("gpt-oss", "bf16")]
    for name in ("sinks", "sliding_window")
]
SERVER = Job(
    "server",
    "llama",
    seeded_requests(SHAPES[:6] + SHAPES[-4:]),
    SETTINGS | SHARING | graphs("FULL_AND_PIECEWISE"),
    environment=BREAKABLE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    served=True,
)


def as_close_as_its_peer(results, job):
    ours = results.errors(job)
    print(f"\n{job}: {ours}")
    theirs = results.errors(job.peer)
    print(f"{job.peer}: {theirs}")
    return (
        ours.overall <= OVERALL_MARGIN * theirs.overall
        and ours.worst_request <= WORST_REQUEST_MARGIN * theirs.worst_request
    )


def steps(results, job):
    (worker,) = results.outcome(job).workers
    return worker.steps.keys()


@for_jobs(*PIECEWISE, *FULL)
def test_logprobs_are_as_close_to_transformers_as_flash_attentions(results, job):
    assert as_close_as_its_peer(results, job)


@for_jobs(*FAULTS)
def test_that_comparison_fails_when_a_feature_is_dropped(results, job):
    assert not as_close_as_its_peer(results, job)


@for_jobs(*PIECEWISE)
def test_default_settings_replay_both_kinds_of_graph_on_a_reserved_cache(results, job):
    assert steps(results, job) >= {("FULL", "decode"), ("PIECEWISE", "mixed")}
    assert results.outcome(job).workers[0].extensible_cache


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
