"""`attn-backend warm` for this card, and then an engine that may not compile."""

import pytest

from tests.engine.gpu_modes import JOB_SECONDS, LAUNCH, SHARING
from tests.engine.harness import for_jobs, slow
from tests.engine.jobs import Job, seeded_requests
from tests.engine.test_on_gpu import SETTINGS

__all__ = ["JOB_SECONDS", "LAUNCH"]

pytestmark = pytest.mark.gpu


def warming(model, **flags):
    settings = SETTINGS | SHARING | {"compilation_config": {"mode": 0}} | flags
    return Job(f"warm-{model}", model, seeded_requests([(500, 4)]), settings, runner="warming")


@for_jobs(slow(warming("gpt-oss", kv_cache_dtype="fp8")), slow(warming("deepseek")))
def test_warm_compiles_just_the_kernels_that_the_engine_loads(results, job):
    _, written, fetched = results.outcome(job)
    assert written == fetched and len(written) >= 4
