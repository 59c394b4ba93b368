"""The parts of the engine and host-time benchmarks that need no engine."""

import argparse

import pytest

from benchmarks import cache_write, inputs
from benchmarks.cases import Layer
from benchmarks.llm.setup import FA3, NO_ATTENTION, OURS, add_setup_options, setups_from
from benchmarks.llm.summary import engine_report
from benchmarks.tables import markdown_table


def test_backends_alternate_and_the_bound_runs_on_one_cache():
    parser = argparse.ArgumentParser()
    add_setup_options(parser, backends=[OURS, FA3, NO_ATTENTION])
    setups = setups_from(parser.parse_args(["--models", "llama-8b"]))
    assert [(setup.cache, setup.backend) for setup in setups] == [
        ("bf16", OURS),
        ("bf16", FA3),
        ("bf16", NO_ATTENTION),
        ("fp8", OURS),
        ("fp8", FA3),
    ]


def test_engine_report_compares_medians_with_the_best_stock_backend_and_the_bound():
    speeds = [(OURS, 105), (OURS, 110), (OURS, 116), (FA3, 100), ("triton_attn", 125)]
    common = {"model": "m", "cache": "fp8", "workload": "w"}
    runs = [common | {"backend": name, "tokens_per_second": speed} for name, speed in speeds]
    runs.append(common | {"cache": "bf16", "backend": NO_ATTENTION, "tokens_per_second": 140})
    runs.append({"model": "m", "cache": "bf16", "backend": OURS, "failure": "out of memory"})
    results = {"commit": "abc", "versions": {}, "config": {}, "settings": {}, "runs": runs}
    report = engine_report(results, markdown_table)
    assert "| 110.0 (3) | 100.0 (1) | 125.0 (1) | 140.0 (1) | 0.880x | 25% | 10.0% |" in report
    assert f"FAILED: m, bf16, {OURS}: out of memory" in report


@pytest.mark.parametrize("kv", ["bf16", "fp8"])
def test_cache_write_times_a_right_writer_and_fails_a_wrong_one(kv, monkeypatch):
    def swapped(key, value, *rest, descale):
        cache_write.WRITERS[OURS](value, key, *rest, descale=descale)

    monkeypatch.setattr(inputs, "MOST_SETS", 2)
    monkeypatch.setitem(cache_write.WRITERS, FA3, swapped)
    ours, wrong = cache_write.time_cache_writes(Layer(4, 2, 16), kv, 40, "cpu")
    assert ours["us"] > 0
    assert "wrong values" in wrong["failure"]
