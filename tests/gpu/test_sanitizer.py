import os
import shutil
import subprocess
import sys

import pytest

from tests.targets import on_tuned_families

LIMIT_S = 300
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "(0 errors, 0 warnings)"}


@on_tuned_families
@pytest.mark.sanitizer
@pytest.mark.timeout(LIMIT_S + 30, method="thread")
@pytest.mark.parametrize("tool", CLEAN)
def test_kernels_are_clean(target, tool, pytestconfig):
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    assert sanitizer, "compute-sanitizer comes with the CUDA toolkit; put it on PATH"
    # Loading the driver's entry points probes for absent ones, which would count as API errors.
    options = ["--report-api-errors=no"] if tool == "memcheck" else []
    script = ["-m", "tests.gpu.small_launches", target.family, str(target.device)]
    result = subprocess.run(
        # Unlike subprocess's own limit, `timeout` also kills the sanitizer's children.
        [
            *("timeout", "--signal=KILL", str(LIMIT_S)),
            *(sanitizer, f"--tool={tool}", "--error-exitcode=9", "--print-limit=4"),
            *("--show-backtrace=device", *options, sys.executable, *script),
        ],
        cwd=pytestconfig.rootpath,
        # Without the caching allocator each tensor is an allocation of its own, with exact bounds.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0 or CLEAN[tool] not in result.stdout:
        pytest.fail(f"exit status {result.returncode}\n{result.stdout[-3000:]}", pytrace=False)
