"""The docs' figures are those of the result files."""

import shutil
from dataclasses import asdict

import pytest

from benchmarks import backward
from benchmarks.method import Method
from benchmarks.publish import PAGES, ROOT, publish
from benchmarks.results import save
from benchmarks.sections import MISSING
from benchmarks.suites import SUITES

ORIGIN = {"card": "H100", "commit": "abc1234", "versions": {"torch": "2.11"}}


def kernel_results(fa3_us=15.0, cases=2, **method):
    """The first `cases` of each suite."""
    rows = {}
    for name, suite in SUITES.items():
        ours = [f"ours:{family}" for family in suite.families] or ["ours", "ours@before"]
        times = dict.fromkeys(ours, 10.0) | {"triton" if suite.families else "fa3": fa3_us}
        entries = {contender: {"us": us, "error": 0.002} for contender, us in times.items()}
        for case in suite.cases()[:cases]:
            row = {"suite": name, "group": case.group, "limit_us": 5.0, "contenders": entries}
            row["phase"] = case.phase
            rows[case.name] = row
    settings = {"method": asdict(Method(**method)), "kernel": None, "fp16": False}
    planned = dict.fromkeys(SUITES, cases)
    return {"suite": "kernels", **ORIGIN, **settings, "planned": planned, "cases": rows}


def engine_results(model, peer_seconds):
    runs = [{"backend": "attn_backend", "mode": "torch.compile on"}] + [
        {"backend": name, "workload": "long", "prefill_seconds": time, "decode_seconds": time}
        for name, time in {"attn_backend": 1.0, "flash_attn": peer_seconds}.items()
    ]
    runs = [{"model": model, "cache": "bf16"} | run for run in runs]
    return {"suite": "engine", **ORIGIN, "config": {}, "settings": {}, "planned": [], "runs": runs}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def test_the_docs_agree_with_the_results():
    assert not publish(ROOT, write=False), "run python -m benchmarks.publish"


def test_every_table_is_drawn_and_a_changed_result_makes_the_docs_stale(root, monkeypatch):
    monkeypatch.setattr(backward, "ROUNDS", 1)
    monkeypatch.setattr(backward, "CALLS", 1)
    folder = root / "benchmarks/results"
    save(kernel_results(), folder / "kernels.json")
    save(engine_results("llama-8b", 1.25), folder / "engine-llama.json")
    save(
        engine_results("gpt-oss-20b", 0.95) | {"commit": "def5678"}, folder / "engine-gpt-oss.json"
    )
    arguments = ["--device", "cpu", "--tokens", "16", "--out", str(folder / "backward.json")]
    assert backward.main(arguments) == 0
    publish(root, write=True)
    assert not publish(root, write=False)

    readme, manual, _ = (" ".join((root / page).read_text().split()) for page in PAGES)
    assert "averages **1.50x**" in readme and "over 2 of 72 cases" in readme
    assert "| 1 request of 120,000 tokens | 0.95x (0.95x) | 1.25x (1.25x) |" in readme
    assert "- gpt-oss-20b: H100; commit def5678;" in manual
    assert "Only 2 of 72 cases ran." in manual and "@before" not in manual
    assert "| 32/8 heads of 128 | 8x2 | both |" in manual
    assert manual.count(MISSING) == 4, "the indexer, batching, the host and the costs have no file"

    save(kernel_results(fa3_us=16.0), folder / "kernels.json")
    stale = {path.name for path in publish(root, write=False)}
    assert stale == {"README.md", "performance.md", "caches.md", "speedup.svg"}


def test_no_figure_outlives_its_results(root):
    (root / "docs/speedup.svg").write_text("<svg/>")
    save(kernel_results(cases=0), root / "benchmarks/results/kernels.json")
    publish(root, write=True)
    assert "The kernels have no published results." in (root / "README.md").read_text()
    assert "Only 0 of 72 cases ran." in (root / "docs/performance.md").read_text()
    assert not (root / "docs/speedup.svg").exists()


def test_results_of_another_method_or_two_of_one_suite_are_refused(root):
    folder = root / "benchmarks/results"
    save(kernel_results(back_to_back=True), folder / "a.json")
    with pytest.raises(ValueError, match="not timed by the default method"):
        publish(root, write=True)
    for name in ("a.json", "b.json"):
        save(kernel_results(), folder / name)
    with pytest.raises(ValueError, match="keep one"):
        publish(root, write=True)


def test_a_models_engines_of_two_commits_are_refused(root):
    for commit in ("abc1234", "def5678"):
        results = engine_results("llama-8b", 1.25) | {"commit": commit}
        save(results, root / f"benchmarks/results/{commit}.json")
    with pytest.raises(ValueError, match="keep one"):
        publish(root, write=True)
