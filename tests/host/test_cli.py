import runpy
import sys
from importlib import metadata

import pytest
import torch

from attn_backend import cli
from attn_backend.commands import check
from attn_backend.kernels.pytorch.family import TorchSchedule


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_the_package_runs_as_a_module_and_gives_its_version(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["attn_backend", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("attn_backend", run_name="__main__")
    assert capsys.readouterr().out == f"attn-backend {metadata.version('attn-backend')}\n"


def test_a_command_that_passes_no_flags_on_refuses_an_unknown_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["info", "--dtype", "half"])
    assert "unrecognized arguments: --dtype half" in capsys.readouterr().err


def test_info_names_the_family_and_the_reason(capsys):
    assert cli.main(["info"]) == 0
    assert "fp16: torch\n    not hopper: it needs an NVIDIA sm_90 card" in capsys.readouterr().out


def test_check_passes_a_right_family_and_fails_a_wrong_one(capsys, monkeypatch):
    monkeypatch.setattr(check, "_SEEDS", 1)
    assert cli.main(["check"]) == 0
    report = capsys.readouterr().out
    assert "FAILED" not in report and "GB/s" in report and "TFLOP/s" in report

    monkeypatch.setattr(TorchSchedule, "run", lambda self, operands, scoring: None)
    assert cli.main(["check"]) == 1
    assert capsys.readouterr().out.count("FAILED") == report.count("  ok") == 5


@pytest.mark.exhaustive
@pytest.mark.parametrize(("arch", "family"), [("sm_61", "pascal"), ("sm_90", "hopper")])
def test_compile_writes_the_targets_own_family(tmp_path, arch, family):
    assert cli.main(["compile", "--arch", arch, "--out", str(tmp_path)]) == 0
    cubins = list(tmp_path.glob(f"{family}-*.cubin"))
    assert len(cubins) == 15 and all(path.read_bytes().startswith(b"\x7fELF") for path in cubins)


def test_compile_refuses_a_target_that_has_no_kernels(capsys, tmp_path):
    with pytest.raises(SystemExit):
        cli.main(["compile", "--arch", "sm_35", "--out", str(tmp_path)])
    assert "sm_90" in capsys.readouterr().err


def test_compile_refuses_a_file_for_a_directory(capsys):
    assert cli.main(["compile", "--arch", "sm_90", "--out", __file__]) == 1
    assert "--out must name a directory" in capsys.readouterr().err
