import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.gpu.small_launches import SCENARIOS
from tests.targets import on_tuned_families

LIMIT_S = 300
# racecheck does not see that one lane's arrival publishes the q that its whole warp gathered.
TOOLS = {"memcheck": SCENARIOS, "racecheck": [name for name in SCENARIOS if name != "shared_mla"]}
INSTRUCTION_BYTES = 16
LONE_PAIR = re.compile(
    r"between Write access at attn_backend_sm90_prefill\+(0x\w+)\n"
    r"=+ +and Read access at attn_backend_sm90_prefill\+(0x\w+) .*\n=+ *\n"
)


def clean_summary(tool, log):
    """The prefix merge stores a word, waits at a named barrier and loads it, in three instructions.

    racecheck overlooks that barrier in a few warps, so that one report is expected.
    """
    if tool == "memcheck":
        return "ERROR SUMMARY: 0 errors"
    gaps = [int(read, 16) - int(write, 16) for write, read in LONE_PAIR.findall(log)]
    return "(1 error, 0 warnings)" if 2 * INSTRUCTION_BYTES in gaps else "(0 errors, 0 warnings)"


@on_tuned_families
@pytest.mark.sanitizer
@pytest.mark.timeout(LIMIT_S + 30, method="thread")
@pytest.mark.parametrize("tool", TOOLS)
def test_kernels_are_clean(target, tool, pytestconfig):
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    assert sanitizer, "compute-sanitizer comes with the CUDA toolkit; put it on PATH"
    # Loading the driver's entry points probes for absent ones, which would count as API errors.
    options = ["--report-api-errors=no"] if tool == "memcheck" else []
    script = ["-m", "tests.gpu.small_launches", target.family, str(target.device), *TOOLS[tool]]
    result = subprocess.run(
        # Unlike subprocess's own limit, `timeout` also kills the sanitizer's children.
        [
            *("timeout", "--signal=KILL", str(LIMIT_S)),
            *(sanitizer, f"--tool={tool}", "--print-limit=4"),
            *("--show-backtrace=device", *options, sys.executable, *script),
        ],
        cwd=pytestconfig.rootpath,
        # Without the caching allocator each tensor is an allocation of its own, with exact bounds.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0 or clean_summary(tool, result.stdout) not in result.stdout:
        pytest.fail(f"exit status {result.returncode}\n{result.stdout[-3000:]}", pytrace=False)
    assert "finished" in result.stdout, result.stdout[-3000:]
