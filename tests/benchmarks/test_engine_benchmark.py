"""The parts of the engine and host-time benchmarks that need no engine."""

import argparse
from types import SimpleNamespace

import pytest

from benchmarks import cache_write, inputs
from benchmarks.cases import Layer
from benchmarks.llm import turns
from benchmarks.llm.setup import FA3, NO_ATTENTION, OURS, Setup, add_setup_options, setups_from
from benchmarks.llm.summary import engine_report
from benchmarks.llm.workloads import USUAL_WORKLOADS, Workload
from benchmarks.results import load
from benchmarks.tables import markdown_table

H100_GIB = 79.1
MOST_TOKENS = max(workload.cached_tokens for workload in USUAL_WORKLOADS.values())


def waves_of(*arguments, memory=H100_GIB):
    parser = argparse.ArgumentParser()
    add_setup_options(parser, backends=[OURS, FA3], caches=["bf16"])
    setups = setups_from(parser.parse_args(arguments), MOST_TOKENS)
    return [
        [(s.model[:3], s.cache, s.backend) for s in wave] for wave in turns.waves(setups, memory)
    ]


def test_rivals_share_a_wave_that_fits_the_card():
    pairs = [[(model, "bf16", OURS), (model, "bf16", FA3)] for model in ("gpt", "lla")]
    assert waves_of() == pairs
    assert waves_of(memory=139) == [pairs[0] + pairs[1]]
    backends = ["--backends", OURS, FA3, NO_ATTENTION]
    assert waves_of("--models", "llama-8b", "--caches", "bf16", "fp8", *backends) == [
        pairs[1],
        [("lla", "bf16", NO_ATTENTION)],
        [("lla", "fp8", OURS), ("lla", "fp8", FA3)],
    ]


def test_the_cache_holds_every_workload_and_the_mode_is_left_to_vllm():
    arguments = Setup("llama-8b", "bf16", OURS, cached_tokens=MOST_TOKENS).arguments
    token_bytes = 32 * 8 * 2 * 128 * 2
    assert arguments["kv_cache_memory_bytes"] / token_bytes > 16 * (8192 + 256) == MOST_TOKENS
    assert not arguments.keys() & {"compilation_config", "enforce_eager", "enable_prefix_caching"}


def test_prompts_share_a_prefix_within_their_group_only():
    first, second, other, _ = Workload(groups=2, requests=2, shared=5, own=3, output=1).prompts(
        9999
    )
    assert first[:5] == second[:5] != other[:5]
    assert len(first) == 8 and first[5:] != second[5:]


@pytest.fixture
def take_turns(monkeypatch, tmp_path):
    """Run stand-in engines, whose jobs are their own seconds on a stand-in clock."""
    clock, gate, events = SimpleNamespace(now=0), tmp_path / "gate", []

    def sleep(_):
        events.append("gate")
        gate.touch()

    class Engine:
        def __init__(self, setup, log):
            self.setup, self.stopped = setup, False

        def send(self, job):
            self.job = job
            events.append((self.setup.backend, job))

        def records(self, deadline):
            clock.now += self.job
            self.stopped = self.setup.backend == "broken"
            yield {"failure": "out of memory"} if self.stopped else {"seconds": self.job}

        def stop(self):
            self.stopped = True

    def run(backends, **options):
        out = tmp_path / "engine.json"
        jobs = {"short": 1, "long": 10}
        turns.Turns(
            results={"runs": []}, out=out, warm_up=0, jobs=jobs, gate=gate, spawn=Engine, **options
        ).run([[Setup("llama-8b", "bf16", backend) for backend in backends]])
        return events, load(out)["runs"]

    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    return run


def test_engines_start_together_then_alternate_within_the_budget(take_turns):
    events, _ = take_turns("ab", rounds=3, budget=30)
    assert events == [
        *[("a", 0), ("b", 0), "gate"],
        *[("a", 1), ("b", 1), ("a", 10), ("b", 10)],
        *[("b", 1), ("a", 1)],
        *[("a", 1), ("b", 1)],
    ]


def test_an_engine_that_fails_costs_the_others_nothing(take_turns):
    _, runs = take_turns(["broken", "a"])
    assert [run.get("seconds", run["backend"]) for run in runs] == ["broken", 0, 1, 10]


def test_engine_report_gives_medians_spreads_and_what_is_amiss():
    times = [(OURS, 1, 2.9), (OURS, 1, 3), (OURS, 1.1, 3.2), (FA3, 2, 4), ("triton_attn", 1, 2)]
    engine = {"model": "m", "cache": "fp8"}
    runs = [
        engine | {"backend": name, "workload": "w", "prefill_seconds": a, "decode_seconds": b}
        for name, a, b in [*times, (NO_ATTENTION, 0.5, 1)]
    ]
    runs[3]["uncached_tokens"] = 8192
    runs.append(engine | {"backend": OURS, "failure": "out of memory"})
    results = {"commit": "abc", "versions": {}, "config": {}, "settings": {}, "runs": runs}
    results["planned"] = [engine | {"backend": OURS, "workloads": ["w", "long"]}]
    report = engine_report(results, markdown_table)
    cells = (
        "1.00 (10.0%) + 3.00 (10.0%) | 2.00 + 4.00 | 1.00 + 2.00 | 0.500 + 1.00 | 1 or 3 | 0.75x"
    )
    assert cells in report
    assert f"Not timed: m, fp8, {OURS} on long." in report
    assert f"{FA3}: the decode of w includes a prefill" in report
    assert f"FAILED: m, fp8, {OURS}: out of memory" in report


@pytest.mark.parametrize("kv", ["bf16", "fp8"])
def test_cache_write_times_a_right_writer_and_fails_a_wrong_one(kv, monkeypatch):
    def swapped(key, value, *rest, descale):
        cache_write.WRITERS[OURS](value, key, *rest, descale=descale)

    monkeypatch.setattr(inputs, "MOST_SETS", 2)
    monkeypatch.setitem(cache_write.WRITERS, FA3, swapped)
    ours, wrong = cache_write.time_cache_writes(Layer(4, 2, 16), kv, 40, "cpu")
    assert ours["us"] > 0
    assert "wrong values" in wrong["failure"]
