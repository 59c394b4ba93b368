"""transformers' models under context parallelism, on two processes."""

import pytest

pytest.importorskip("transformers")

from tests.parallel import model_scenarios
from tests.parallel.group import assert_passed, torchrun


@pytest.mark.parametrize("scenario", model_scenarios.SCENARIOS["sample"])
def test_a_model_trains_as_in_one_process_or_is_refused(scenario):
    assert_passed(scenario, 2, "sample", model_scenarios.__name__)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", model_scenarios.SCENARIOS["all"])
def test_every_causal_model_gives_one_processs_logits_or_is_refused(model_type):
    assert_passed(model_type, 2, "all", model_scenarios.__name__)


@pytest.mark.parametrize("core", ["ring", pytest.param("ulysses", marks=pytest.mark.exhaustive)])
def test_the_example_trains_under_fsdp2_as_one_process_does(pytestconfig, core):
    root = pytestconfig.rootpath
    output = torchrun(root, root / "examples/context_parallel.py", "--core", core)
    assert output.count("the gradients equal one process's") == 3
