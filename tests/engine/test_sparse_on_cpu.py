"""DeepSeek-V3.2 and GLM-5 through the real engine, on prompts longer than their top-k."""

from dataclasses import replace

from tests.emulator import needs_emulator
from tests.engine.configs import TOP_K
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job, seeded_requests, with_factors
from tests.engine.test_on_cpu import JOB_SECONDS, LAUNCH, SEEDED, variant

__all__ = ["JOB_SECONDS", "LAUNCH"]

# Within the top-k; crossing it while decoding; past it and past a chunk.
SHAPES = [(7, 6), (TOP_K - 2, 6), (200, 6)]
SETTINGS = SEEDED | {"block_size": 64}
DEEPSEEK = Job(
    "deepseek-v32",
    "deepseek-v32",
    with_factors(seeded_requests(SHAPES)),
    SETTINGS,
    rounds=2,
    imitated_graphs="FULL_DECODE_ONLY",
)
GLM = replace(variant("glm-5", DEEPSEEK), model="glm-5")
SCORED = replace(
    variant("sparse-scored", DEEPSEEK),
    requests=with_factors(seeded_requests(SHAPES, forced=True)),
    imitated_graphs=None,
)


@for_jobs(DEEPSEEK, slow(GLM), slow(variant("sparse-two-ranks", DEEPSEEK, tensor_parallel_size=2)))
def test_a_sparse_models_greedy_tokens_equal_transformers(results, job):
    assert results.shortfalls(job).max() == 0


@for_jobs(DEEPSEEK)
def test_its_steps_were_chunked_replayed_and_found_in_the_prefix_cache(results, job):
    outcome = results.outcome(job)
    assert {("NONE", "mixed"), ("FULL", "decode")} <= outcome.workers[0].steps.keys()
    assert outcome.completions[-1].cached_tokens > TOP_K


MTP = variant(
    "sparse-mtp", DEEPSEEK, speculative_config={"method": "mtp", "num_speculative_tokens": 2}
)


@for_jobs(slow(replace(MTP, model="deepseek-v32-mtp")))
def test_its_own_drafts_are_verified_and_change_no_token(results, job):
    assert results.shortfalls(job).max() == 0
    assert ("FULL", "verify") in results.outcome(job).workers[0].steps


@for_jobs(slow(SCORED))
def test_a_sparse_models_logprobs_equal_transformers(results, job):
    print(errors := results.errors(job))
    assert errors.worst_request < 1e-3


@for_jobs(*(slow(variant(f"sparse-{x}", SCORED, kv_cache_dtype=x)) for x in ("fp8", "fp8_ds_mla")))
def test_its_fp8_caches_stay_close(results, job):
    """The scale changes in place, after the model has noted that it is 1."""
    print(errors := results.errors(job))
    assert 1e-3 < errors.overall < 0.15


def emulated(card, cache):
    job = variant(f"sparse-on-{card}", SCORED, dtype="bfloat16", kv_cache_dtype=cache)
    return slow(replace(job, emulated_card=card))


@needs_emulator
@for_jobs(emulated("sm_80", "auto"), emulated("sm_90", "fp8_ds_mla"))
def test_the_cuda_kernels_serve_it_in_the_emulator(results, job):
    print(errors := results.errors(job))
    family = {"sm_80": "ampere", "sm_90": "hopper"}[job.emulated_card]
    assert f"with its {family} kernels" in results.log(job) and "slower" not in results.log(job)
    assert errors.overall < 0.15
