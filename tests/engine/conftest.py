import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.engine import harness, releases

LOG_VARIABLE = "ATTN_BACKEND_ENGINE_LOGS"
SECONDS_VARIABLE = "ATTN_BACKEND_ENGINE_SECONDS"


def _launch(module):
    """Modules that name the same `LAUNCH` run their jobs together, and import vLLM once."""
    return getattr(module, "LAUNCH", module.__name__)


def _skipped(item):
    conditions = (marker.args[0] for marker in item.iter_markers("skipif"))
    return item.get_closest_marker("skip") is not None or any(conditions)


@pytest.fixture(scope="session")
def _launches():
    return {}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory, _launches):
    """Run, side by side, the `job`s that this launch's selected tests take, and their peers."""
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    launch = _launch(request.module)
    if launch in _launches:
        return _launches[launch]
    wanted = [
        item.callspec.params["job"]
        for item in request.session.items
        if "results" in item.fixturenames and _launch(item.module) == launch and not _skipped(item)
    ]
    jobs = list(dict.fromkeys(each for job in wanted for each in (job, job.peer) if each))
    assert len({job.name for job in jobs}) == len(jobs), "a job's name is also its log's"
    # The slowest start first. A peer stays beside its job, in case the launch runs out of time.
    peers = {job.peer for job in jobs}
    jobs.sort(key=lambda job: (not job.served, not (job.compiled or job in peers)))
    scratch = tmp_path_factory.mktemp("engine")
    folder = Path(os.environ.get(LOG_VARIABLE) or scratch).resolve()
    on_gpu = request.node.get_closest_marker("gpu") is not None
    _launches[launch] = harness.run(
        jobs,
        folder,
        scratch,
        on_gpu=on_gpu,
        timeout=request.module.JOB_SECONDS,
        total_timeout=float(os.environ.get(SECONDS_VARIABLE) or "inf"),
        release=getattr(request.module, "RELEASE", releases.INSTALLED),
    )
    return _launches[launch]
