"""The continuous-batching benchmark, at a tiny size on the CPU."""

import threading
import time
from dataclasses import replace

import pytest

from attn_backend.kernels.selection import KERNEL_VARIABLE
from attn_backend.plan import Plan

pytest.importorskip("transformers", minversion="5.25")

from benchmarks import continuous_batching as benchmark
from benchmarks.results import load

TINY = "--small --device cpu --requests 3 --tokens 40 --new-tokens 8 --layers 1 --run-limit 60"


def test_it_times_both_sides_and_says_what_it_left_out(tmp_path, capsys):
    out = tmp_path / "results.json"
    assert benchmark.main([*TINY.split(), "--budget", "0", "--out", str(out), "--families"]) == 0
    results = load(out)
    sdpa, *skipped, ours = results["runs"]
    assert results["speedup"] == pytest.approx(sdpa["seconds"] / ours["seconds"], rel=1e-3)
    assert capsys.readouterr().out.count("over --budget") == len(skipped) == 4


def test_a_run_that_the_budget_cuts_short_gives_no_bound_on_sdpas_time():
    options = benchmark.parse(TINY.split())
    model = benchmark.build("llama", benchmark.SMALL, 1, options)
    slow = benchmark.time_sdpa(model, options, {}, 1e-6, time.monotonic() + 60)
    assert slow == {"over_seconds": 1e-6}
    options.new_tokens = 10_000
    late = benchmark.time_sdpa(model, options, {}, 60, time.monotonic() + 0.1)
    assert late == {"skipped": "over --budget"}


def test_the_speedup_is_over_sdpas_best_and_needs_our_time():
    sdpa = [{"seconds": 6.0}, {"over_seconds": 5.0}, {"failure": "out of memory"}]
    sdpa = [run | {"attention": "sdpa"} for run in sdpa]
    assert benchmark.speedup([*sdpa, {"attention": benchmark.OURS, "seconds": 2.0}]) == 2.5
    assert benchmark.speedup([*sdpa, {"attention": benchmark.OURS, "failure": "x"}]) is None


def test_a_check_passes_right_attention_and_fails_one_without_sinks(monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, "torch")  # so that it is put back
    monkeypatch.setattr(benchmark.torch, "set_num_threads", lambda count: None)
    monkeypatch.setitem(benchmark._inherited, "card_is_free", free := threading.Event())
    free.set()
    options = benchmark.parse(TINY.split())
    assert "failure" not in benchmark.check("torch", "gpt_oss", options)

    run = Plan.run

    def without_sinks(plan, q, k, v, scoring, **outputs):
        run(plan, q, k, v, replace(scoring, sinks=None), **outputs)

    monkeypatch.setattr(Plan, "run", without_sinks)
    assert "off by" in benchmark.check("torch", "gpt_oss", options)["failure"]
