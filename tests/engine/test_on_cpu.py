"""The real engine on the `torch` family, in float32, against transformers' eager attention."""

from dataclasses import replace

import pytest

from tests.engine import soak
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import (
    HOOK_MODULES,
    WINDOW,
    Job,
    Request,
    Soak,
    seeded_requests,
    with_factors,
)

LAUNCH = "cpu"
JOB_SECONDS = 900
CHUNK = 96
SETTINGS = {
    "attention_backend": "attn_backend",
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": CHUNK,
    "kv_cache_memory_bytes": 2**26,
}
SEEDED = SETTINGS | {"skip_tokenizer_init": True}
# Shorter than the window; crossing it while decoding; longer than it and than three chunks.
SHAPES = [(7, 12), (WINDOW - 3, 8), (300, 8)]
SPAWNED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
STORY = "The keeper climbed the stairs, lit the lamp and looked out over the sea. "

SMOLLM = Job(
    "smollm2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    (Request("The capital of France is", 8), Request(STORY * 7 + "The next morning,", 8)),
    SETTINGS,
    rounds=2,
)
GPT_OSS = Job("gpt-oss", "gpt-oss", with_factors(seeded_requests(SHAPES)), SEEDED, rounds=2)


def variant(name, job=GPT_OSS, **settings):
    return replace(job, name=name, settings=job.settings | settings, rounds=1)


ONE_GROUP = variant("windows-in-one-cache-group", disable_hybrid_kv_cache_manager=True)
TENSOR_PARALLEL = variant("tensor-parallel", tensor_parallel_size=2)
PIPELINE_PARALLEL = pytest.param(
    variant("pipeline-parallel", pipeline_parallel_size=2), marks=pytest.mark.exhaustive
)
DECODE_GRAPHS = replace(variant("decode-graphs"), imitated_graphs="FULL_DECODE_ONLY")
MIXED_GRAPHS = replace(variant("mixed-graphs"), imitated_graphs="FULL")
DRAFT_GRAPHS = variant(
    "draft-graphs",
    DECODE_GRAPHS,
    speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2},
)
SERVER = replace(
    variant("server"),
    model="llama",
    served=True,
    environment=SPAWNED,
    rejected=(
        *(Request((1, 2), 1, factor=factor) for factor in (0, -1.5, "high")),
        Request((1, 2), 1, factor=0, switch="stream"),
        Request((1, 2), 1, factor=1.2, switch="use_beam_search"),
    ),
    calls={
        key: ("/v1/completions", {"prompt": [1, 2], key: value})
        for key, value in (("softmax_scale_factor", 0), ("yarn_factor", 4))
    },
)

SCORED = replace(variant("scored"), requests=with_factors(seeded_requests(SHAPES, forced=True)))
FP8 = variant("fp8", SCORED, kv_cache_dtype="fp8")
FAULTS = [
    replace(SCORED, name=f"without-{argument}", dropped=argument, peer=SCORED)
    for argument in ("sinks", "sliding_window")
]
STOCK = replace(
    variant("stock-backend", attention_backend="triton_attn"),
    requests=seeded_requests([(5, 2)]),
    rejected=(Request((1, 2), 1, factor=-1),),
)
STEP1 = {"architectures": ["Step1ForCausalLM"], "num_attention_groups": 8}
REFUSALS = [
    (variant("small-pages", block_size=8), "block_size not supported"),
    (variant("other-cache", kv_cache_dtype="fp8_inc"), "kv_cache_dtype not supported"),
    (variant("r-swa", hf_overrides={"rswa_window": 32}), "R-SWA not supported"),
    (variant("causal-flags", hf_overrides={"canvas_length": 8}), "a causal flag per request"),
    (
        replace(variant("root-alibi", hf_overrides=STEP1), model="llama"),
        "square-root ALiBi",
    ),
]


@for_jobs(TENSOR_PARALLEL, PIPELINE_PARALLEL, SERVER, SMOLLM, GPT_OSS, ONE_GROUP)
def test_greedy_tokens_equal_transformers(results, job):
    assert results.shortfalls(job).max() == 0


@pytest.mark.parametrize(
    ("job", "kinds"),
    [(DECODE_GRAPHS, ["decode"]), (MIXED_GRAPHS, ["decode", "mixed"]), (DRAFT_GRAPHS, ["verify"])],
    ids=["decode-graphs", "mixed-graphs", "draft-graphs"],
)
def test_a_graph_replays_the_plan_that_each_padded_step_updates(results, job, kinds):
    assert results.shortfalls(job).max() == 0
    assert {("FULL", kind) for kind in kinds} <= results.outcome(job).workers[0].steps.keys()


@for_jobs(SMOLLM, GPT_OSS)
def test_prompts_are_chunked_and_share_steps_with_decodes(results, job):
    outcome = results.outcome(job)
    assert max(len(completion.prompt) for completion in outcome.completions) > CHUNK
    assert {("NONE", "mixed"), ("NONE", "decode")} <= outcome.workers[0].steps.keys()


@for_jobs(SMOLLM, GPT_OSS)
def test_a_repeated_prompt_hits_the_prefix_cache(results, job):
    completions = results.outcome(job).completions
    first, again = completions[len(job.requests) - 1], completions[-1]
    assert first.cached_tokens == 0
    assert again.cached_tokens >= CHUNK


@for_jobs(TENSOR_PARALLEL, PIPELINE_PARALLEL)
def test_every_spawned_worker_runs_the_backend(results, job):
    workers = results.outcome(job).workers
    assert ["backend" in worker.plugin_modules for worker in workers] == [True, True]


@for_jobs(GPT_OSS, SERVER)
def test_one_log_line_names_the_family(results, job):
    assert results.log(job).count("attn_backend serves this model with its torch kernels") == 1


@for_jobs(SERVER)
def test_the_server_answers_a_factor_that_it_cannot_use_with_400(results, job):
    rejections = results.outcome(job).rejections
    assert all("answered 400" in each and "softmax_scale_factor" in each for each in rejections)
    assert "beam search" in rejections[-1]
    for key, (status, answer) in results.outcome(job).answers.items():  # At the body's top level.
        assert (status, key in answer) == (400, True)


@for_jobs(SCORED)
def test_logprobs_equal_transformers(results, job):
    errors = results.errors(job)
    print(f"{job}: {errors}")
    assert errors.worst_request < 1e-3


@for_jobs(FP8)
def test_an_fp8_cache_costs_only_its_rounding(results, job):
    """The `torch` family gains nothing from an FP8 q, so only K and V are rounded."""
    alike = results.errors(job, fp8_reference="kv")
    others = [results.errors(job, fp8_reference=rounded) for rounded in ("", "qkv")]
    print(f"{job}: {alike} when rounded alike; {others[0]} unrounded; {others[1]} with q rounded")
    assert alike.overall < min(other.overall for other in others) / 2
    assert not results.outcome(job).workers[0].quantised_queries


@for_jobs(*FAULTS)
def test_dropping_a_feature_shows_in_the_logprobs(results, job):
    errors = results.errors(job)
    print(f"{job}: {errors}")
    assert errors.overall > 100 * results.errors(job.peer).overall


@pytest.mark.parametrize(("job", "cause"), REFUSALS, ids=[job.name for job, _ in REFUSALS])
def test_a_setting_that_cannot_be_served_is_refused_at_start_up(results, job, cause):
    failure = results.result(job)
    assert cause in failure
    assert "drop --attention-backend" in failure


COMPACT = SEEDED | {"kv_cache_dtype": "int_k8v4"}


@for_jobs(
    slow(soak.soaked(Soak(32, 40, 40), SEEDED, clients=6, pages=14)),
    slow(soak.soaked(Soak(48, 40, 40, (2, 4)), COMPACT, 6, 10, "soak-yarn", "short-qwen3")),
)
def test_a_busy_server_stays_finite_and_steady(results, job):
    soak.assert_steady(results.outcome(job))


@for_jobs(STOCK)
def test_another_backend_runs_without_loading_ours(results, job):
    assert results.shortfalls(job).max() == 0
    loaded = set(results.outcome(job).workers[0].plugin_modules)
    assert loaded == {"cpu", "cpu.platform", "cpu.ops", *HOOK_MODULES}
    assert results.outcome(job).rejections == [""]
