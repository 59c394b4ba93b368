"""What the commands say of the packages and the devices."""

from __future__ import annotations

import platform
from importlib import metadata
from importlib.util import find_spec

import torch

from attn_backend.integrations.vllm import versions
from attn_backend.kernels.cards import describe
from attn_backend.spec import FP8, Problem

_PACKAGES = ("attn-backend", "torch", "cuda-bindings", "triton", "vllm", "transformers")


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def vllm_obstacle(*, on_volta_release: str | None = None) -> str | None:
    """Why a command that needs vLLM cannot run; None if it can.

    A command that vLLM 0.19.1 cannot serve gives its cause and its way out as `on_volta_release`.
    """
    if find_spec("vllm") is None:
        return 'This command needs vLLM: run pip install ".[vllm]" in the source tree.'
    if on_volta_release and versions.is_volta_release():
        return f"This command does not run {versions.ON_VOLTA_RELEASE}, {on_volta_release}."
    return versions.mismatch()


def print_versions() -> None:
    print(f"{'python':<14}{platform.python_version()}")
    for package in _PACKAGES:
        print(f"{package:<14}{version(package) or 'not installed'}")


def devices() -> list[torch.device]:
    """Every GPU, or else the CPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus or [torch.device("cpu")]


def title(device: torch.device) -> str:
    card = describe(device)
    if card.vendor == "cpu":
        return "cpu (no GPU found)"
    if card.vendor == "amd":
        return f"{device}, {card.name} ({card.gfx}, {card.multiprocessors} CUs)"
    major, minor = card.capability
    return f"{device}, {card.name} (capability {major}.{minor}, {card.multiprocessors} SMs)"


def paged_layer(head_size: int, dtype: torch.dtype) -> Problem:
    return Problem(
        q_heads=32,
        kv_heads=8,
        head_size=head_size,
        value_size=head_size,
        q_dtype=dtype,
        kv_dtype=dtype,
        out_dtype=torch.bfloat16 if dtype == FP8 else dtype,
        page_size=16,
        window=(-1, 0),
    )
