"""Compile with another NVRTC than PyTorch's."""

from functools import cache

from attn_backend.jit import nvrtc

_load = cache(nvrtc.Nvrtc)


def use_nvrtc(patch, folder):
    """`folder` is where pip's `--target` put `nvidia-cuda-nvrtc-cu12`."""
    library = _load(f"{folder}/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    patch.setattr(nvrtc, "_usual", lambda: library)
