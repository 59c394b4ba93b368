"""The `triton` family: every feature and shape, on AMD and NVIDIA cards."""

from attn_backend.kernels.triton.family import TritonFamily

__all__ = ["TritonFamily"]
