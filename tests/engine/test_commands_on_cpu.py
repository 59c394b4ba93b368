"""`attn-backend compare` and `attn-backend warm`, against the real engine."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job, Request, seeded_requests
from tests.engine.test_on_cpu import JOB_SECONDS, LAUNCH, SEEDED, SMOLLM, STORY

__all__ = ["JOB_SECONDS", "LAUNCH"]


def comparing(name, model, requests=(), settings=SEEDED, **flags):
    sizes = {"repeats": 1, "output_len": 2}
    return Job(f"compare-{name}", model, requests, settings | sizes | flags, runner="comparing")


def with_stubborn(layers, job):
    return replace(job, environment={"STUBBORN_LAYERS": layers})


PARTLY_OURS, NOT_OURS = (
    with_stubborn(layers, Job(f"stubborn-{layers}", "gemma2", (), SEEDED, runner="stubborn"))
    for layers in ("windowed", "all")
)
WITH_SINKS = comparing("sinks", "granite-sinks", input_len=20)
WITHOUT_SINKS = replace(WITH_SINKS, name="compare-without-sinks", dropped="sinks")
OWN_PROMPTS = seeded_requests([(20, 0), (5, 0)])
FP8 = comparing("fp8", "granite-sinks", OWN_PROMPTS, kv_cache_dtype="fp8", json=True)
TEXT = (Request(STORY, 0), Request("Why is the sky blue?", 0))
TRAINED = comparing("trained", SMOLLM.model, TEXT, {"enforce_eager": True}, json=True)
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SETUPS = [
    comparing("drafts", "qwen3", speculative_config=DRAFTS, output_len=8, json=True),
    comparing("two-ranks", "qwen3", tensor_parallel_size=2, json=True),
]
STOPS = [
    (comparing("long", "qwen3", seeded_requests([(3, 0), (511, 0)])), "line 2: its 511 tokens"),
    (comparing("bfloat16", "qwen3", dtype="bfloat16"), "use --dtype float32"),
    (comparing("replicas", "qwen3", data_parallel_size=2), "drop --data-parallel-size"),
    *(
        pytest.param(job, cause, marks=pytest.mark.exhaustive)
        for job, cause in [
            (comparing("encoder", "bert", max_num_batched_tokens=512), "a decoder-only model"),
            (comparing("refused", "qwen3", hf_overrides={"rswa_window": 32}), "R-SWA"),
            (with_stubborn("all", comparing("ignored", "qwen3")), "nothing to compare"),
        ]
    ),
]


@for_jobs(WITHOUT_SINKS)
def test_compare_prints_one_table_and_shows_its_progress(results, job):
    _, out, err = results.outcome(job)
    for label in ("Time to first", "Decode, no shared", "Decode, 90% shared", "Cache capacity"):
        assert re.search(rf"^{label}.* [\d,.]+ +[\d,.]+ +[\d.]+x$", out, re.MULTILINE), label
    assert "attn_backend serves this model with its torch kernels" in out
    assert err.index("stock: timing decode") < err.index("attn_backend: timing decode")


@for_jobs(WITHOUT_SINKS, slow(WITH_SINKS))
def test_compare_fails_only_a_wrong_backend(results, job):
    status, out, _ = results.outcome(job)
    assert status == ("FAILED: the logprobs disagree" in out) == bool(job.dropped)


@for_jobs(PARTLY_OURS)
def test_start_up_warns_if_some_layers_ignore_the_flag(results, job):
    assert "attn_backend serves only 1 of this model's 2 attention layers" in results.log(job)
    assert "1 on TRITON_ATTN" in results.log(job)


@for_jobs(NOT_OURS)
def test_start_up_warns_if_all_layers_ignore_the_flag(results, job):
    assert "attn_backend serves none of this model's layers" in results.log(job)


@for_jobs(FP8)
def test_stock_runs_on_its_default_cache_if_it_lacks_the_format(results, job):
    """vLLM's Triton backend has no FP8 on the CPU."""
    report = json.loads(results.outcome(job).out)
    stock, ours = report["stock"], report["attn_backend"]
    assert (stock["cache_formats"], ours["cache_formats"]) == (["float32"], ["fp8"])
    assert ours["cache_tokens"] == pytest.approx(4 * stock["cache_tokens"], rel=0.01)
    assert "its default cache" in report["notes"][0]
    assert not any("layers" in note for note in report["notes"])
    assert report["workload"]["prompt_tokens"] == 25
    assert report["agrees"] and report["logprobs"]["difference"]["mean"] > 0.001


@for_jobs(*map(slow, [TRAINED, *SETUPS]))
def test_compare_passes_a_right_backend(results, job):
    status, out, err = results.outcome(job)
    assert status == 0, out + err
    assert json.loads(out)["agrees"]


@pytest.mark.parametrize(("job", "cause"), STOPS, ids=lambda value: getattr(value, "name", ""))
def test_compare_stops_with_the_cause(results, job, cause):
    status, out, err = results.outcome(job)
    assert (status, out) == (1, "")
    assert cause in err


def warming(model, card, **flags):
    settings = SEEDED | {"dtype": "bfloat16"} | flags
    requests = seeded_requests([(100, 2), (3, 2)])
    return Job(
        f"warm-{model}-{card}", model, requests, settings, runner="warming", emulated_card=card
    )


BLACKWELL = warming("gemma2", "sm_100", kv_cache_dtype="fp8", speculative_config=DRAFTS)
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
WITH_OUR_ROPE = warming("gpt-oss-small", "sm_90", enforce_eager=False, compilation_config=GRAPHS)
DEPLOYMENTS = [
    warming("gpt-oss", "sm_90", kv_cache_dtype="fp8"),
    warming("deepseek", "sm_90"),
    warming("deepseek-v32", "sm_86", kv_cache_dtype="fp8_ds_mla", block_size=64),
    warming("llama4", "sm_75", dtype="float16"),
    warming("bloom", "sm_80", additional_config={"share_prefixes": False}),
    warming("gemma4", "sm_86"),
]


@for_jobs(BLACKWELL, WITH_OUR_ROPE, *map(slow, DEPLOYMENTS))
def test_warm_compiles_just_the_kernels_that_the_engine_loads(results, job):
    _, written, fetched = results.outcome(job)
    assert written == fetched and len(written) >= 3
    assert any(name.startswith("attn_backend_rope") for name in written) == (job is WITH_OUR_ROPE)


@for_jobs(BLACKWELL, slow(DEPLOYMENTS[0]))
def test_start_up_warns_only_on_sm_100_that_stock_is_probably_faster(results, job):
    """Once from `warm`, and once from the engine."""
    warnings = results.log(job).count("attn_backend has no native kernel for sm_100")
    assert warnings == (2 if job is BLACKWELL else 0)


@pytest.mark.exhaustive
def test_deepseek_v4_is_said_to_ignore_the_flag(tmp_path):
    pytest.importorskip("vllm")
    from transformers import DeepseekV4Config

    fields = {"architectures": ["DeepseekV4ForCausalLM"], "dtype": "bfloat16"}
    DeepseekV4Config(num_hidden_layers=4, **fields).save_pretrained(tmp_path)
    flags = ["--arch=sm_90", "--kv-cache-dtype=fp8", "--skip-tokenizer-init"]
    command = [sys.executable, "-m", "attn_backend", "warm", tmp_path, *flags]
    printed = subprocess.check_output(command, text=True)
    assert "attn_backend serves none of this model's layers" in printed
    assert "nothing to compile" in printed
