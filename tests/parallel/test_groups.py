"""Ring and Ulysses on real processes. Each group starts once, and runs all its scenarios."""

import re

import pytest

from attn_backend.nn import AttentionConfig
from attn_backend.parallel import RingCore
from tests.parallel.group import assert_passed, torchrun
from tests.parallel.scenarios import SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS["cpu"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_on_the_cpu(ranks, scenario):
    assert_passed(scenario, ranks, "cpu")


@pytest.mark.gpu(family="hopper")
def test_on_processes_that_share_a_gpu():
    """As one test, so that parallel workers do not each start a group."""
    for scenario in SCENARIOS["cuda"]:
        assert_passed(scenario, 2, "cuda")


def test_a_parallel_core_asks_for_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        RingCore(AttentionConfig(q_heads=1, kv_heads=1, head_size=8))


def test_the_documented_example_runs_under_torchrun(pytestconfig, tmp_path):
    page = (pytestconfig.rootpath / "docs" / "parallel.md").read_text()
    script = tmp_path / "example.py"
    script.write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    assert torchrun(pytestconfig.rootpath, script).count("matches one process") == 2
