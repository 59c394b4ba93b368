"""Where each release of vLLM is. A test module names one as its `RELEASE`."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What an engine would otherwise import during its turn.
_ENGINE_MODULES = (
    "vllm.entrypoints.common.cli_args",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.gpt_oss",
    "vllm.model_executor.models.transformers",
)


@dataclass(frozen=True)
class Release:
    python: Path = Path(sys.executable)
    packages: Path | None = None
    """A folder whose packages hide that interpreter's own."""
    offline: str = "offline"
    """The module that runs a job through `vllm.LLM`."""
    modules: tuple[str, ...] = _ENGINE_MODULES
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def needed(self):
        missing = not (self.packages or self.python).exists()
        return pytest.mark.skipif(missing, reason="`make releases` installs this vLLM")


INSTALLED = Release()
V0_34 = Release(packages=ROOT / ".releases/vllm-0.34")
V0_19 = Release(
    ROOT / ".releases/vllm-0.19/bin/python",
    offline="offline_0_19",
    modules=(
        "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
        "vllm.model_executor.models.gpt_oss",
    ),
    # It imports Triton ahead of our platform. Only its drafters launch Triton's kernels on a CPU.
    environment={"TRITON_INTERPRET": "1"},
)
