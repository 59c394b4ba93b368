"""The real vLLM 0.19.1 on torch 2.10, on the CPU, against transformers' eager attention."""

import json
from dataclasses import replace

import pytest

from attn_backend import cli
from attn_backend.integrations.vllm import versions
from tests.emulator import needs_emulator
from tests.engine import scenarios
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job, seeded_requests, with_factors
from tests.engine.releases import V0_19 as RELEASE
from tests.engine.test_on_cpu import CHUNK, JOB_SECONDS, SEEDED, SERVER, SMOLLM, variant

__all__ = ["JOB_SECONDS", "RELEASE"]

pytestmark = RELEASE.needed
EXACT = 1e-3
WINDOW = 48

# Shorter than the window; crossing it while decoding; longer than it and than a chunk.
SHAPES = [(7, 8), (WINDOW - 3, 6), (CHUNK + 30, 4)]
SINKS = Job("sinks", "gpt-oss-small", with_factors(seeded_requests(SHAPES)), SEEDED, rounds=2)
DECODE_GRAPHS = replace(variant("decode-graphs", SINKS), imitated_graphs="FULL_DECODE_ONLY")
MIXED_GRAPHS = replace(variant("mixed-graphs", SINKS), imitated_graphs="FULL")
FP8 = variant("fp8", SINKS, kv_cache_dtype="fp8")


def on_cpu(job):
    return replace(job, settings=SEEDED | job.settings, environment={})


def errors(results, job, **options):
    """Of the log-probabilities along the tokens that the engine chose."""
    pairs = zip(job.requests * job.rounds, results.outcome(job).completions, strict=True)
    requests = tuple(replace(request, forced=done.tokens or None) for request, done in pairs)
    found = results.errors(replace(job, rounds=1), requests=requests, **options)
    print(f"{job}: {found}")
    return found


def steps(results, job):
    return results.outcome(job).workers[0].steps


@for_jobs(SINKS, DECODE_GRAPHS, MIXED_GRAPHS, slow(SMOLLM))
def test_tokens_and_logprobs_equal_transformers(results, job):
    assert results.shortfalls(job).max() == 0
    assert errors(results, job).worst_request < EXACT
    assert "(v0.19.1)" in results.log(job)


@for_jobs(SINKS)
def test_prompts_are_chunked_among_decodes_and_then_found_in_the_cache(results, job):
    assert {("NONE", "mixed"), ("NONE", "decode")} <= steps(results, job).keys()
    completions = results.outcome(job).completions
    assert completions[len(job.requests) - 1].cached_tokens == 0
    assert completions[-1].cached_tokens >= CHUNK


@pytest.mark.parametrize(
    ("job", "kinds"), [(DECODE_GRAPHS, ["decode"]), (MIXED_GRAPHS, ["decode", "mixed"])], ids=str
)
def test_steps_ran_under_graphs(results, job, kinds):
    assert {("FULL", kind) for kind in kinds} <= steps(results, job).keys()


@for_jobs(DECODE_GRAPHS)
def test_the_memory_profile_sees_the_plans_and_its_cache_is_let_go(results, job):
    stand_ins, trial_cache_lives = results.outcome(job).workers[0].profile
    assert stand_ins > 0 and not trial_cache_lives


@for_jobs(FP8)
def test_an_fp8_cache_costs_only_its_rounding(results, job):
    assert errors(results, job, fp8_reference="kv").overall < errors(results, job).overall / 2


PREFIXES = on_cpu(scenarios.PREFIXES)


@for_jobs(PREFIXES)
def test_factors_are_checked_and_keep_prefixes_apart(results, job):
    outcome = results.outcome(job)
    assert [completion.cached_tokens > 0 for completion in outcome.completions] == scenarios.HITS
    assert errors(results, job).worst_request < EXACT
    assert all("softmax_scale_factor must be a number" in each for each in outcome.rejections)


@for_jobs(on_cpu(scenarios.CROWDED))
def test_factors_outlast_preemption(results, job):
    assert results.outcome(job).workers[0].preemptions > 0
    assert errors(results, job).worst_request < EXACT


ON_VOLTA = replace(
    scenarios.sharing("on-sm_70", SINKS.model, 1, 8, 192, 192, **SEEDED | {"dtype": "float16"}),
    emulated_card="sm_70",
    imitated_graphs="FULL_DECODE_ONLY",
    probes=("probe_report_savings_at_once",),
    checked=None,
    peer=None,
)


@needs_emulator
@for_jobs(ON_VOLTA)
def test_voltas_kernels_serve_in_the_emulator_and_read_a_shared_prefix_once(results, job):
    assert "with its volta kernels" in results.log(job) and "slower" not in results.log(job)
    assert errors(results, job).worst_request < 0.01  # float16
    assert results.shortfalls(job).max() < 0.02
    assert max(results.savings(job)) > 75
    assert ("FULL", "decode") in steps(results, job)
    assert results.outcome(job).workers[0].late_compiles == 0


KINDS = ("qwen3", "bloom", "gemma2", "gemma4", "llama4", "bert", "modernbert", "whisper")


def of_its_kind(job):
    if job.model == "modernbert":  # This release makes its window one key short on each side.
        job = variant(job.name, job, hf_overrides={"local_attention": 32 + 2})
    return slow(on_cpu(scenarios.scaled(job)))


@for_jobs(*(of_its_kind(job) for job in scenarios.KINDS if job.name in KINDS))
def test_other_kinds_of_model_equal_transformers(results, job):
    assert errors(results, job).worst_request < EXACT


@for_jobs(on_cpu(scenarios.SELF_DRAFTED))
def test_a_model_accepts_all_of_its_own_drafts(results, job):
    assert errors(results, job).worst_request < EXACT
    # The longest answer has 13 tokens: one from its prefill, and then four a step.
    assert steps(results, job) == {("NONE", "prefill"): 1, ("NONE", "verify"): 3}


@for_jobs(slow(variant("scaled-drafts", on_cpu(scenarios.scaled(scenarios.SELF_DRAFTED)))))
def test_drafts_are_verified_at_each_requests_factor(results, job):
    assert errors(results, job).worst_request < EXACT
    assert steps(results, job)["NONE", "verify"] > 0


TRACED = replace(
    variant("traced", PREFIXES, enforce_eager=False, compilation_config={"mode": 3}),
    environment={"VLLM_CPU_CI_ENV": "1"},  # Dynamo without Inductor.
    compiled=True,
)


@for_jobs(slow(TRACED))
def test_a_traced_model_equals_transformers(results, job):
    assert results.outcome(job).workers[0].compiled
    assert errors(results, job).worst_request < EXACT


@for_jobs(slow(variant("tensor-parallel", SINKS, tensor_parallel_size=2)))
def test_two_ranks_equal_transformers(results, job):
    assert errors(results, job).worst_request < EXACT


# By name, a path and what a short request adds at its body's top level.
_CALLS = {
    "scaled": ("/v1/completions", {"softmax_scale_factor": 0.1}),
    "scaled by xargs": ("/v1/completions", {"vllm_xargs": {"softmax_scale_factor": 0.1}}),
    "plain": ("/v1/completions", {}),
    "yarn": ("/v1/completions", {"yarn_factor": 2}),
    "lost": ("/inference/v1/generate", {"softmax_scale_factor": 0.1}),
}
_BODY = {"prompt": SINKS.requests[0].prompt, "temperature": 0, "return_token_ids": True}
SERVED = replace(
    SERVER,
    model="qwen3",
    calls={name: (path, _BODY | fields) for name, (path, fields) in _CALLS.items()},
)


@for_jobs(slow(SERVED))
def test_the_server_ignores_no_factor_at_the_bodys_top_level(results, job):
    answers = results.outcome(job).answers
    scaled, by_xargs, plain = (
        json.loads(answers[name][1])["choices"][0]["token_ids"] for name in list(_CALLS)[:3]
    )
    assert scaled == by_xargs != plain
    for name, key in ("yarn", "yarn_factor"), ("lost", "softmax_scale_factor"):
        status, body = answers[name]
        assert status == 400 and key in body


@for_jobs(slow(SERVED))
def test_the_server_takes_our_flag_and_answers_a_bad_factor_with_400(results, job):
    assert results.shortfalls(job).max() == 0
    rejections = results.outcome(job).rejections
    assert all("answered 400" in each and "softmax_scale_factor" in each for each in rejections)


CONNECTOR = scenarios.CONNECTED.settings["kv_transfer_config"]
TREE = scenarios.SELF_DRAFTED.settings["speculative_config"] | {
    "speculative_token_tree": "[(0,), (1,), (0, 0)]"
}
REFUSALS = [
    (replace(variant("mla", SINKS), model="deepseek"), "MLA is not served"),
    (on_cpu(scenarios.GEMMA3), "bidirectional attention within images is not served"),
    (variant("connector", SINKS, kv_transfer_config=CONNECTOR), "a KV connector or KV offloading"),
    (
        replace(variant("new-runner", SINKS), environment={"VLLM_USE_V2_MODEL_RUNNER": "1"}),
        "VLLM_USE_V2_MODEL_RUNNER",
    ),
    (
        variant("draft-tree", on_cpu(scenarios.SELF_DRAFTED), speculative_config=TREE),
        "a tree of drafts",
    ),
    (variant("yarn", SINKS, additional_config={"yarn_factors": [2]}), "yarn_factors"),
]


@pytest.mark.parametrize(("job", "cause"), REFUSALS, ids=[job.name for job, _ in REFUSALS])
def test_what_this_release_lacks_is_refused_by_name(results, job, cause):
    assert f"{cause} on vLLM 0.19.1" in results.result(job)


@pytest.mark.parametrize("command", ["compare MODEL", "warm MODEL --arch sm_75"])
def test_the_commands_that_need_a_later_release_say_so(command, monkeypatch, capsys):
    monkeypatch.setattr(versions, "installed", lambda: "0.19.1")
    assert cli.main(command.split()) == 1
    assert "does not run on vLLM 0.19.1" in capsys.readouterr().err
