"""`attn-backend compare` on this card; `warm` for it, and then an engine that may not compile."""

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


SIZES = {"input_len": 1024, "output_len": 32, "batch_size": 8, "repeats": 1}
EAGER = SETTINGS | SHARING | {"enforce_eager": True}
del EAGER["attention_backend"]
COMPARISON = Job("compare", "gpt-oss", (), EAGER | SIZES, runner="comparing")


@for_jobs(COMPARISON)
def test_compare_finds_that_we_agree_with_stock(results, job):
    status, out, err = results.outcome(job)
    print(out)
    assert status == 0, out + err
    assert "attn_backend serves this model with its" in out
