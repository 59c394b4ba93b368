"""The benchmarks of the cache formats, on tiny cases and the CPU."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks import inputs
from benchmarks.accuracy import Expected
from benchmarks.cache_accuracy import distance
from benchmarks.caches import FORMATS, format_rows
from benchmarks.cases import Case, Layer, Request
from benchmarks.runner import our_runner

TINY = Case("tiny", Layer(4, 2, 16, sinks=True), (Request(1, 70), Request(20, 90)), "bf16", 16)


@pytest.mark.parametrize("kv", FORMATS)
def test_each_format_is_built_run_and_judged(kv, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_SETS", 2)
    built = inputs.build_inputs(replace(TINY, kv=kv), "cpu")
    runner, expected = our_runner(built), Expected(built)
    for index in range(built.sets):
        runner.attend(index)
    assert "failure" not in expected.judge(runner.out)
    assert "failure" in expected.judge(runner.out.flip(0))


def test_the_table_compares_long_decodes_with_fp8_and_prefills_with_bf16():
    times = {
        "long": ("decode", {"fp8": 100, "int_k8v4": 80}),
        "short": ("decode", {"fp8": 10, "int_k8v4": 20}),
        "prompt": ("prefill", {"bf16": 90, "int_k8v4": 100}),
    }
    cases = {
        f"cache/{shape}/{kv}": {"phase": phase, "contenders": {"ours": {"us": us}}}
        for shape, (phase, by_format) in times.items()
        for kv, us in by_format.items()
    }
    accuracy = {"runs": [{"model": "a/b", "cache": "int_k8v4", "kl": 0.003}]}
    rows = {name: rest for name, *rest in format_rows({"cases": cases}, accuracy)}
    assert rows["`int_k8v4`"] == ["200", "0.0030", "1.25x", "0.90x", "", ""]


def test_kl_is_that_of_the_exact_predictions_from_the_found_ones():
    exact, found = torch.full((1, 8), 1 / 8), torch.tensor([[1 / 2] + [1 / 14] * 7])
    expected = (math.log(1 / 4) + 7 * math.log(14 / 8)) / 8
    assert distance([exact.log()], [found.log()])["kl"] == pytest.approx(expected)
