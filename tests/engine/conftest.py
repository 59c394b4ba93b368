import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.engine import harness

LOG_VARIABLE = "ATTN_BACKEND_ENGINE_LOGS"


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Run, side by side, the `job`s that this module's selected tests take, and their peers."""
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    wanted = [
        item.callspec.params["job"]
        for item in request.session.items
        if item.module is request.module and "results" in item.fixturenames
    ]
    jobs = list(dict.fromkeys(filter(None, [*wanted, *(job.peer for job in wanted)])))
    jobs.sort(key=lambda job: not job.served)  # A server takes longest, so it goes first.
    scratch = tmp_path_factory.mktemp("engine")
    folder = Path(os.environ.get(LOG_VARIABLE) or scratch).resolve()
    on_gpu = request.node.get_closest_marker("gpu") is not None
    return harness.run(jobs, folder, scratch, on_gpu=on_gpu, timeout=request.module.JOB_SECONDS)
