"""The kernel benchmark, on tiny cases and the CPU."""

import math
import shutil
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import attn_backend
from attn_backend import Limits, reference
from benchmarks import contenders, inputs, kernels, peers, report, timing
from benchmarks.accuracy import Expected
from benchmarks.cases import Case, Layer, Request, yardstick
from benchmarks.inputs import build_inputs
from benchmarks.limit import limit_us
from benchmarks.method import Method
from benchmarks.results import load
from benchmarks.runner import our_runner
from benchmarks.speedups import by_suite, speedup
from benchmarks.suites import SUITES, sharp
from benchmarks.summary import kernel_report
from benchmarks.sweep import GROUP_SIZES, PAGE_SIZES, sweep
from benchmarks.tables import plain_table
from benchmarks.timing import time_runners

LAYER = Layer(q_heads=4, kv_heads=2, head_size=16, sinks=True, window=24)
REQUESTS = (Request(1, 70), Request(30, 30), Request(20, 90))
TINY = Case("tiny/mixed/bf16", LAYER, REQUESTS, "bf16", page_size=16)


@pytest.fixture(autouse=True)
def few_sets(monkeypatch):
    monkeypatch.setattr(inputs, "MOST_SETS", 3)


def with_cases(monkeypatch, suite, cases, **changes):
    monkeypatch.setitem(SUITES, suite, replace(SUITES[suite], cases=lambda: cases, **changes))


def test_yardstick_falls_into_six_groups():
    assert Counter(case.group for case in yardstick()) == {
        "window": 16,
        "mixed": 6,
        "decode, 16-bit": 18,
        "decode, FP8": 14,
        "prefill, 16-bit": 10,
        "prefill, FP8": 8,
    }


def test_limit_is_bytes_for_decode_and_operations_for_prefill():
    cases = {case.name: case for case in yardstick()}
    window_bytes = 256 * 64 * (128 * 8 * 2 + 64 * 3)
    assert limit_us(cases["gptoss-window/decode-256x4k/fp8"]) == pytest.approx(
        1.4 + window_bytes / 3.35e6
    )
    operations = 4 * 32 * 128 * 8192 * 8193 / 2
    assert limit_us(cases["llama8b/prefill-1x8k/bf16"]) == pytest.approx(1.4 + operations / 798e6)


def test_sweep_is_seeded_and_covers_its_axes():
    cases = sweep()
    assert cases == sweep() != sweep(seed=1)
    assert {case.layer.q_heads // case.layer.kv_heads for case in cases} == set(GROUP_SIZES)
    assert {case.page_size for case in cases} == set(PAGE_SIZES)
    assert all(0 < r.queries <= r.context for case in cases for r in case.requests)


@pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.parametrize("name", ["MIN_LAUNCH_GRID_SIZE_2D", "NUM_PAR_SOFTMAX_SEGMENTS"])
def test_triton_gets_the_settings_of_its_backend(name):
    backend = Path(find_spec("vllm").origin).parent / "v1/attention/backends/triton_attn.py"
    assert f"\n{name} = {getattr(peers, name)} " in backend.read_text()


def test_only_visible_pages_are_allocated_and_none_is_shared():
    table = build_inputs(TINY, "cpu").block_table
    assert (table > 0).int().tolist() == [
        [0, 0, 1, 1, 1, 0],
        [1, 1, 0, 0, 0, 0],
        [0, 0, 1, 1, 1, 1],
    ]
    assert sorted(table[table > 0].tolist()) == list(range(1, 10))


@pytest.mark.parametrize("kv", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("window", [None, 24])
def test_sampled_error_is_zero_for_the_paged_reference(kv, window):
    data = build_inputs(replace(TINY, kv=kv, layer=replace(LAYER, window=window)), "cpu")
    out = [
        reference.attention(
            *data.qkv(index),
            cu_seqlens_q=data.cu_seqlens_q,
            seqused_k=data.seqused_k,
            block_table=data.block_table,
            window_size=data.case.layer.reach,
            sinks=data.sinks,
        )[0]
        for index in range(data.sets)
    ]
    assert Expected(data).judge(torch.stack(out))["error"] < 1e-12


def test_check_passes_our_timed_output_and_fails_damaged_ones():
    data = build_inputs(TINY, "cpu")
    expected, runner, no_sinks = (
        Expected(data),
        our_runner(data),
        our_runner(replace(data, sinks=None)),
    )
    time_runners(runner, no_sinks)
    assert "failure" not in expected.judge(runner.out)
    assert "wrong output" in expected.judge(no_sinks.out)["failure"]
    runner.out[-1, 15] = math.nan
    assert "unwritten" in expected.judge(runner.out)["failure"]


def test_a_failing_peer_loses_no_other_result(monkeypatch, tmp_path, capsys):
    def broken(_):
        raise RuntimeError("no kernel image")

    def right_and_idle(data):
        return [our_runner(data), replace(our_runner(data), setting="idle", attend=lambda _: None)]

    with_cases(monkeypatch, "yardstick", [TINY])
    monkeypatch.setitem(contenders.PEERS, "fa3", right_and_idle)
    monkeypatch.setitem(contenders.PEERS, "triton", broken)
    path, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    assert kernels.main(["--device", "cpu", "--commit", "abc", "--out", str(path)]) == 1

    row = load(path)["cases"][TINY.name]
    ours, fa3, triton = (row["contenders"][name] for name in ("ours", "fa3", "triton"))
    assert fa3["setting"] == "torch", "the faster setting wrote nothing, and must not count"
    assert speedup(row) == fa3["us"] / ours["us"]
    assert "no kernel image" in triton["failure"]

    capsys.readouterr()
    report.main([str(path), "--chart", str(chart)])
    assert f"| {TINY.name} |" in capsys.readouterr().out
    assert TINY.name in chart.read_text()

    alone = ["--device", "cpu", "--contenders", "ours", "--out", str(tmp_path / "alone.json")]
    kernels.main([*alone, "--peers-from", str(path)])
    assert "Worst case: tiny" in capsys.readouterr().out


def test_report_names_losses_and_missed_targets():
    def row(ours, fa3, triton, xqa):
        times = {"ours": {"us": ours}, "fa3": {"us": fa3}, "triton": {"us": triton}}
        return {"group": "mixed", "limit_us": 1.0, "recorded_xqa_us": xqa, "contenders": times}

    cases = {"win": row(1.0, 9.0, 4.5, None), "loss": row(4.0, 2.0, 8.0, 3.2)}
    results = {"suite": "yardstick", "commit": "abc", "versions": {}, "cases": cases}
    lines = kernel_report(results, plain_table).splitlines()
    mixed = next(line for line in lines if line.startswith("mixed"))
    assert mixed.split()[:6] == ["mixed", "2", "1.50x", "0.50x", "1.70x", "NO"]
    assert "- Losses: loss (0.50x)." in lines
    assert "- Over 1.05x XQA's recorded time: loss (1.25x)." in lines


def test_fp16_runs_each_shape_once_and_fa3_only_without_sinks():
    cases = kernels.parse(["--fp16", "--list"]).cases
    assert len({(case.layer, case.requests) for case in cases}) == len(cases) == 40
    assert {(case.dtype, case.out_dtype) for case in cases} == {(torch.float16, torch.float16)}
    assert {case.layer.sinks for case in cases if contenders.entered(case, ["fa3"])} == {False}


def test_a_forced_family_is_not_replaced_by_one_that_could_run(monkeypatch, tmp_path, capsys):
    with_cases(monkeypatch, "yardstick", [TINY])
    common = ["--device", "cpu", "--contenders", "ours", "--out", str(tmp_path / "forced.json")]
    assert kernels.main([*common, "--kernel", "torch", "--fp16"]) == 0
    assert kernels.main([*common, "--kernel", "hopper"]) == 1
    assert "kernel='hopper' cannot serve" in capsys.readouterr().out


def test_the_default_method_is_an_engines():
    options = kernels.parse(["--list"])
    assert {case.page_size for case in options.cases} == {64}
    assert not options.method.back_to_back
    cases = {case.name.split("/")[1]: case for case in options.cases}
    for batch, query_len in {"decode-8x4k": 1, "verify-32x4x4k": 4, "mixed": None}.items():
        expected = Limits(requests=1024, tokens=8192, query_len=query_len)
        assert options.method.limits(cases[batch]) == expected
    assert Method(batch_limits=True).limits(TINY) == Limits(requests=3, tokens=51, query_len=30)


def test_an_ordinary_kernel_precedes_each_call_and_its_time_is_subtracted(monkeypatch):
    cpu, seen = torch.device("cpu"), []
    spaced, bare = (timing.Graph(lambda _: None, 4, cpu, spaced) for spaced in (True, False))
    spaced._call = lambda _: seen.append(int(spaced.spacer))
    spaced.replay()
    assert [count - seen[0] for count in seen] == list(range(8))
    times = {spaced: 10.0, bare: 7.0}
    monkeypatch.setattr(timing, "_medians", lambda graphs: [times.get(g, 1.5) for g in graphs])
    assert timing.time_graphs([spaced, bare]) == [8.5, 7.0]


def first_head_logits(kind):
    case = Case("", Layer(2, 1, 64), (Request(1, 40), Request(1, 3000)), "bf16", logits=kind)
    data = build_inputs(case, "cpu", sets=1)
    q, k, _ = data.qkv(0)
    keys = k[data.block_table[1].long()].flatten(0, 1)[:3000, 0]
    return keys.double() @ q[1, 0].double() * case.layer.scale


def test_sharp_inputs_have_the_logits_that_they_name():
    normal = first_head_logits("normal").std()
    assert first_head_logits("q-times-10").std() / normal == pytest.approx(10, rel=0.01)
    assert first_head_logits("q-times-30").std() / normal == pytest.approx(30, rel=0.01)
    noise = first_head_logits("falling") + 0.1 * torch.arange(3000)
    assert noise.abs().max() < 5


def test_an_fp8_error_that_is_normal_for_a_peer_voids_our_time():
    data = build_inputs(replace(TINY, kv="fp8"), "cpu")
    expected, runner = Expected(data), our_runner(data)
    time_runners(runner)
    assert "failure" not in expected.judge(runner.out)
    assert "wrong output" in expected.judge(runner.out * 1.025)["failure"]
    assert "failure" not in expected.judge(runner.out * 1.025, peer=True)
    assert "wrong output" in expected.judge(runner.out * 1.1, peer=True)["failure"]


def test_suites_share_a_run_and_a_cut_run_says_so_and_resumes(monkeypatch, tmp_path, capsys):
    prompts = [case for case in sharp() if "llama8b/prefill" in case.name]
    with_cases(monkeypatch, "sharp", [replace(case, requests=REQUESTS[:1]) for case in prompts])
    with_cases(monkeypatch, "families", [TINY], families=("torch",))
    for peer in ("fa3", "triton"):
        monkeypatch.setitem(contenders.PEERS, peer, lambda data: [our_runner(data)])
    monkeypatch.setattr(timing, "MOST_REPLAYS", 3)
    path = tmp_path / "results.json"
    command = ["--sharp", "--families", "--device", "cpu", "--out", str(path)]
    kernels.main([*command, "--budget", "0"])
    assert "Only 0 of 7 cases ran." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="another method"):
        kernels.main([*command, "--resume", "--back-to-back"])

    assert kernels.main([*command, "--resume"]) == 0
    report = capsys.readouterr().out
    assert "Over normal" in report and "Only" not in report
    suites = by_suite(load(path))
    assert len(suites["sharp"]["cases"]) == 7
    assert suites["families"]["cases"][TINY.name]["contenders"].keys() == {"ours:torch", "triton"}


def test_other_checkouts_run_their_own_code_beside_ours(monkeypatch, tmp_path, capsys):
    damage = "\n_run = Plan.run\nPlan.run = lambda self, q, *a, **k: _run(self, -q, *a, **k)\n"
    for name, addition in {"same": "", "wrong": damage}.items():
        package = tmp_path / name / "attn_backend"
        shutil.copytree(Path(attn_backend.__file__).parent, package)
        with (package / "__init__.py").open("a") as file:
            file.write(addition)
    with_cases(monkeypatch, "yardstick", [TINY])
    monkeypatch.chdir(tmp_path)
    alone = ["--device", "cpu", "--contenders", "ours", "--out", "results.json"]
    assert kernels.main([*alone, "--against", "same", "wrong"]) == 1

    timed = load(Path("results.json"))["cases"][TINY.name]["contenders"]
    assert [name for name, entry in timed.items() if "failure" in entry] == ["ours@wrong"]
    lines = capsys.readouterr().out.splitlines()
    ratio = next(line.split()[3] for line in lines if line.split()[:2] == ["same", "window"])
    assert float(ratio) == pytest.approx(timed["ours"]["us"] / timed["ours@same"]["us"], rel=1e-3)
    assert "- Groups over 1% slower than wrong: window (not compared)." in lines
