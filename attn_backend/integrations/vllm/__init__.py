"""The vLLM plugin's entry points.

Every vLLM process loads this module, whichever backend it runs, so it only registers names and
hooks. vLLM imports the backend itself once an engine selects it.
"""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

import torch

from attn_backend.integrations.vllm import versions

if TYPE_CHECKING:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

NAME = "ATTN_BACKEND"
OWN_CACHE = "int_k8v4"
CPU_SWITCH = "ATTN_BACKEND_CPU"


def register() -> AttentionBackendEnum | None:
    """Make `--attention-backend=attn_backend` known to this process. Safe to call again."""
    if versions.is_volta_release():
        from attn_backend.integrations.vllm.v0_19 import hooks

        hooks.install()
        return _register_name(f"{__name__}.v0_19.backend.Backend")
    obstacle = versions.mismatch() or versions.incompatibility(selected=False)
    if obstacle is None and versions.is_tested():
        _install_hooks()
        return _register_name(f"{__name__}.front.Front")
    try:
        if obstacle is None:
            _install_hooks()
        return _register_name(f"{__name__}.untested.CheckedFront")
    except Exception as error:  # Another version may be anything, and that vLLM must still run.
        logging.getLogger(__name__).warning(obstacle or f"attn_backend cannot load: {error!r}")
        return None


def _install_hooks() -> None:
    from attn_backend.integrations.vllm import hooks

    hooks.install()


def _register_name(class_path: str) -> AttentionBackendEnum:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(NAME, class_path)
        # A spawned worker unpickles its config before it loads plugins, so unpickling the member
        # must register it there.
        vars(member)["__reduce_ex__"] = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]


def use_cpu_if_no_gpu() -> bool:
    """Call it before vLLM is imported. Returns whether engines will run on the CPU."""
    # Counting devices does not initialise CUDA, which would stop vLLM from forking its workers.
    if torch.cuda.device_count() == 0:
        os.environ[CPU_SWITCH] = "1"
    return os.environ.get(CPU_SWITCH) == "1"


def cpu_platform() -> str | None:
    """Name the platform that runs vLLM's CUDA wheel on a CPU, if `ATTN_BACKEND_CPU=1`."""
    if os.environ.get(CPU_SWITCH) != "1":
        return None
    # The model runner's own kernels are Triton's, and only its interpreter runs them on a CPU.
    # Without a driver, vLLM leaves Triton on only if the GPUs are hidden on purpose.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return f"{__name__}.{'v0_19.cpu' if versions.is_volta_release() else 'cpu.platform'}.Platform"
