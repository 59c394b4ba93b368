"""Rehearse an engine's start-up on the CPU, to learn which kernels it will load on a card."""

from __future__ import annotations

import os


def choose_platform() -> None:
    """Call it before anything imports vLLM, which settles on a platform once."""
    # Without a driver, vLLM leaves Triton on only if the GPUs are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("TRITON_INTERPRET", None)  # An interpreted kernel cannot be compiled.
    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: f"{__name__}.platform.CardPlatform"
