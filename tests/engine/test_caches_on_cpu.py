"""Compact and e5m2 caches through the real engine, against transformers rounded the same way."""

from dataclasses import replace

from tests.emulator import needs_emulator
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job
from tests.engine.test_on_cpu import JOB_SECONDS, LAUNCH, SCORED, variant

__all__ = ["JOB_SECONDS", "LAUNCH"]

ERRORS = {"int8_per_token_head": 0.02, "fp8_per_token_head": 0.08, "int4_per_token_head": 0.2}
"""Of attention's output, on normal inputs. Under the interpreter, stock rounds to FP8 coarsely."""
SMALL = replace(SCORED, model="gpt-oss-small")


def stored_as(name, label="", job=SMALL, **settings):
    return variant(f"{name}{label}", job, kv_cache_dtype=name, **settings)


K8V4 = replace(stored_as("int_k8v4"), rounds=2, imitated_graphs="FULL")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SKIPPED = stored_as("int_k8v4", "-skip-layers", kv_cache_dtype_skip_layers=["sliding_window"])
OTHERS = [
    stored_as("int8_per_token_head"),
    stored_as("fp8_e5m2"),
    slow(stored_as("int4_per_token_head")),
    slow(stored_as("fp8_per_token_head")),
    slow(stored_as("int_k8v4", "-unequal-heads", replace(SCORED, model="qwen3"))),
    slow(stored_as("int_k8v4", "-tensor-parallel", tensor_parallel_size=2)),
]


def assert_only_rounded(results, job, stored, layers=None):
    alike = results.errors(job, fp8_reference=(stored, layers))
    unrounded = results.errors(job)
    print(f"{job}: {alike} when rounded alike; {unrounded} unrounded")
    assert alike.overall < unrounded.overall / 2


@for_jobs(K8V4, *OTHERS)
def test_a_cache_costs_only_its_rounding(results, job):
    assert_only_rounded(results, job, job.settings["kv_cache_dtype"])


@for_jobs(K8V4)
def test_a_heads_tokens_lie_together_and_hit_the_prefix_cache(results, job):
    outcome = results.outcome(job)
    assert outcome.workers[0].cache_layout == "LBHNC"
    assert outcome.completions[-1].cached_tokens > 0
    assert ("FULL", "decode") in outcome.workers[0].steps


@for_jobs(SKIPPED)
def test_skipped_layers_keep_their_own_format(results, job):
    assert_only_rounded(results, job, "int_k8v4", layers=(1,))


def greedy(job):
    requests = tuple(
        replace(each, prompt=each.prompt[:8] * 4, forced=None) for each in job.requests
    )
    return replace(job, requests=requests)


PLAIN = greedy(stored_as("int_k8v4", "-plain"))
DRAFTING = replace(greedy(stored_as("int_k8v4", "-drafts", speculative_config=NGRAM)), peer=PLAIN)


@for_jobs(slow(DRAFTING))
def test_speculation_changes_no_token(results, job):
    ours, plain = ([x.tokens for x in results.outcome(each).completions] for each in (job, PLAIN))
    assert ours == plain
    assert ("NONE", "verify") in results.outcome(job).workers[0].steps


@needs_emulator
@for_jobs(slow(replace(stored_as("int_k8v4", "-on-sm_90", dtype="float16"), emulated_card="sm_90")))
def test_hoppers_kernels_serve_it_in_the_emulator(results, job):
    assert "with its hopper kernels" in results.log(job) and "slower" not in results.log(job)
    assert_only_rounded(results, job, "int_k8v4")


@for_jobs(replace(stored_as("int_k8v4", "-mla"), model="deepseek"))
def test_mla_refuses_it_by_name(results, job):
    assert "kv_cache_dtype int_k8v4 not supported with MLA" in results.result(job)


def exchange(name):
    return Job(f"{name}-pages", SMALL.model, (), {"kv_cache_dtype": name}, runner="stock_pages")


def assert_pages_are_shared(results, job, between_readers=0.005):
    for found in results.outcome(job).values():
        assert found["page bytes"][0] == found["page bytes"][1]
        for writer in ("stock", "ours"):
            assert found[writer]["between readers"] < between_readers
            assert found[writer]["our reader"] < 0.002
            assert found[writer]["stock's reader"] < 0.01
            assert found[writer]["from exact"] < ERRORS[job.settings["kv_cache_dtype"]]


@for_jobs(*map(exchange, ERRORS))
def test_each_backend_reads_the_pages_that_the_other_wrote(results, job):
    assert_pages_are_shared(results, job)
