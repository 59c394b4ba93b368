"""The vLLM plugin's entry points.

Every vLLM process loads this module, whichever backend it runs, so it only registers names and
hooks. vLLM imports the backend itself once an engine selects it.
"""

from __future__ import annotations

import logging
import os
from importlib import metadata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

NAME = "ATTN_BACKEND"
CPU_SWITCH = "ATTN_BACKEND_CPU"
VERSIONS = ("0.35.0",)


def register() -> AttentionBackendEnum | None:
    """Make `--attention-backend=attn_backend` known to this process. Safe to call again."""
    if (mismatch := version_mismatch()) is None:
        from attn_backend.integrations.vllm import hooks

        hooks.install()
        return _register_name(f"{__name__}.front.Front")
    try:
        return _register_name(f"{__name__}.untested.Refusal")
    except Exception:  # Another version's registry may be anything, and that vLLM must still run.
        logging.getLogger(__name__).warning(mismatch)
        return None


def version_mismatch() -> str | None:
    """Why the installed vLLM cannot have this backend; None if it can."""
    installed = metadata.version("vllm")
    if installed.partition("+")[0] in VERSIONS:
        return None
    return (
        f"attn_backend works with vLLM {' or '.join(VERSIONS)}, and this is {installed}. "
        f"Run `pip install vllm=={VERSIONS[-1]}`, or choose another attention backend."
    )


def _register_name(class_path: str) -> AttentionBackendEnum:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(NAME, class_path)
        # A spawned worker unpickles its config before it loads plugins, so unpickling the member
        # must register it there.
        vars(member)["__reduce_ex__"] = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]


def cpu_platform() -> str | None:
    """Name the platform that runs vLLM's CUDA wheel on a CPU, if `ATTN_BACKEND_CPU=1`."""
    if os.environ.get(CPU_SWITCH) != "1":
        return None
    # The model runner's own kernels are Triton's, and only its interpreter runs them on a CPU.
    # Without a driver, vLLM leaves Triton on only if the GPUs are hidden on purpose.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return f"{__name__}.cpu.platform.Platform"
