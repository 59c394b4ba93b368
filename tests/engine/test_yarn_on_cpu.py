"""YaRN for one request, through the real engine, against transformers loaded with that YaRN."""

from dataclasses import replace

import pytest

from tests.engine import dflash, yarn_jobs
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Request
from tests.engine.test_features_on_cpu import EXACT, on_cpu, worker
from tests.engine.test_on_cpu import CHUNK, JOB_SECONDS, LAUNCH, SMOLLM
from tests.engine.yarn_jobs import mixed, requests, speculating

__all__ = ["JOB_SECONDS", "LAUNCH"]


def compiled(job, backend):
    """On a CPU vLLM traces the model once, as on a GPU, but does not split the graph."""
    environment = {"VLLM_CPU_CI_ENV": str(int(backend == "eager"))}
    settings = job.settings | {"enforce_eager": False, "compilation_config": {"mode": 3}}
    return replace(job, settings=settings, environment=environment, compiled=True)


UNLISTED = (3, 0, -2, 2.5, float("nan"), "4", "AUTO", True, [2])
TOO_LONG = [(64, 1, None, 1), (60, 5, 1, 1), (90, 7, 2, 2), (190, 3, "auto", 4), (193, 1, 4, 4)]
QWEN3 = on_cpu(
    yarn_jobs.QWEN3,
    imitated_graphs="FULL",
    rejected=(
        *(Request((1, 2), 1, yarn=factor) for factor in UNLISTED),
        *requests(TOO_LONG, forced=False),
    ),
)
CROWDED = compiled(on_cpu(yarn_jobs.CROWDED), "eager")
SMOLLM_WITH_YARN = replace(
    SMOLLM,
    name="yarn-smollm2",
    requests=(
        SMOLLM.requests[0],
        replace(SMOLLM.requests[1], yarn="auto", rope=(4, 64)),
    ),
    settings=SMOLLM.settings
    | {"max_model_len": None, "hf_overrides": {"max_position_embeddings": 64}}
    | {"additional_config": {"yarn_factors": [4]}},
)
OTHERS = [
    on_cpu(mixed("llama"), imitated_graphs="FULL_DECODE_ONLY"),
    on_cpu(mixed("mistral")),
    on_cpu(mixed("qwen3-moe")),
    on_cpu(mixed("llama", "vllms-own-llama", model_impl="vllm")),
    on_cpu(mixed("qwen3", "qwen3-of-transformers", model_impl="transformers")),
    on_cpu(mixed("qwen3", "tensor-parallel", tensor_parallel_size=2)),
    on_cpu(mixed("qwen2", "pipeline-parallel", pipeline_parallel_size=2)),
    on_cpu(mixed("qwen3", "microbatches"), probes=("probe_imitate_microbatches",)),
    on_cpu(mixed("qwen3", "reloaded"), starts_as="short-qwen3"),
    on_cpu(mixed("qwen2", "fitted", max_model_len=-1, num_gpu_blocks_override=13)),
    compiled(on_cpu(mixed("qwen3", "inductor-qwen3")), "inductor"),
    compiled(on_cpu(mixed("llama", "inductor-llama")), "inductor"),
]


@for_jobs(QWEN3, CROWDED, *map(slow, OTHERS))
def test_each_request_of_a_batch_gets_the_model_with_its_own_yarn(results, job):
    errors, without = results.errors(job), results.errors(job, requests=yarn_jobs.native(job))
    print(f"{job}: {errors}; {without} against transformers with no YaRN")
    assert errors.worst_request < EXACT
    assert without.overall > 100 * errors.overall
    assert worker(results, job).compiled == job.compiled


@for_jobs(QWEN3)
def test_prompts_were_chunked_and_graphs_replayed(results, job):
    assert max(len(request.prompt) for request in job.requests) > CHUNK
    assert {("FULL", "mixed"), ("FULL", "decode")} <= worker(results, job).steps.keys()


@for_jobs(QWEN3)
def test_prefixes_are_shared_only_under_equal_yarn_factors(results, job):
    repeats = results.outcome(job).completions[-len(yarn_jobs.HITS) :]
    assert [completion.cached_tokens > 0 for completion in repeats] == yarn_jobs.HITS


@for_jobs(QWEN3)
def test_an_unlisted_factor_or_too_long_a_request_is_told_the_choices(results, job):
    choices = '1 (up to 64 tokens), 2 (up to 96 tokens), 4 (up to 192 tokens), and "auto"'
    rejections = results.outcome(job).rejections
    assert [choices in each for each in rejections] == [True] * len(job.rejected)
    assert all("is not served" in each for each in rejections[: len(UNLISTED)])


@for_jobs(CROWDED)
def test_requests_were_preempted(results, job):
    assert worker(results, job).preemptions > 0


SELF_DRAFTED = on_cpu(
    yarn_jobs.SELF_DRAFTED, imitated_graphs="FULL_DECODE_ONLY", probes=("probe_count_drafts",)
)
OTHER_DRAFTERS = [
    on_cpu(speculating("ngram", "llama", method="ngram", prompt_lookup_max=1)),
    on_cpu(speculating("drafted-qwen2", "qwen2", "short-qwen2", method="draft_model")),
    on_cpu(
        speculating(
            "dflash",
            drafter=dflash.NAME,
            method="dflash",
            num_speculative_tokens=dflash.DRAFTS,
            attention_backend="attn_backend",
        )
    ),
]


@for_jobs(SELF_DRAFTED, *map(slow, OTHER_DRAFTERS))
def test_speculation_keeps_the_tokens_of_each_requests_yarn(results, job):
    assert results.shortfalls(job).max() == 0
    assert "verify" in {kind for _, kind in worker(results, job).steps}


@for_jobs(SELF_DRAFTED)
def test_a_drafter_with_native_rope_has_drafts_rejected_under_graphs(results, job):
    report = worker(results, job)
    assert ("FULL", "verify") in report.steps
    assert report.events["rejected drafts"] > 0


@for_jobs(slow(SMOLLM_WITH_YARN))
def test_a_trained_llama_gets_transformers_tokens(results, job):
    assert results.shortfalls(job).max() == 0


def refused(name, model="short-qwen3", options=None, **settings):
    return on_cpu(yarn_jobs.job(name, "", (), options, **settings), model=model)


LLAMA_3_1 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
REFUSALS = [
    (refused("gpt-oss", "gpt-oss"), "already scales its RoPE, with yarn"),
    (
        refused("llama-3.1", "short-llama", hf_overrides={"rope_parameters": LLAMA_3_1}),
        "already scales its RoPE, with llama3",
    ),
    (refused("bloom", "bloom"), "BloomForCausalLM is not one of"),
    (refused("beyond", max_model_len=257), "max_model_len is 257, and they reach 1 to 256"),
    (refused("stock", attention_backend="triton_attn"), "--attention-backend is not attn_backend"),
]


@pytest.mark.parametrize(("job", "cause"), REFUSALS, ids=[job.name for job, _ in REFUSALS])
def test_yarn_factors_that_cannot_be_served_are_refused_at_start_up(results, job, cause):
    failure = results.result(job)
    assert cause in failure
    assert "drop yarn_factors" in failure
