"""Where keys come from, and how they are stored: the two records that kernels are selected by.

CUDA, Triton and PyTorch each implement every record here once, and find it by its `name`.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KeySource:
    """Which rows of k and v hold a request's keys."""

    name: str


CONTIGUOUS = KeySource("contiguous")
"""Consecutive rows of a padded or packed tensor."""
PAGED = KeySource("paged")
"""The pages that the request's row of the block table lists."""


@dataclass(frozen=True)
class CacheFormat:
    """How a row, which is one head of one token's key or value, is stored."""

    name: str
    dtype: torch.dtype
    """Of the tensors that hold it."""
    quantised: bool = False
    """Whether a row is stored divided by its descale and rounded, and is dequantised to be read."""

    @property
    def largest(self) -> float:
        """The largest stored value. Quantising saturates there."""
        return torch.finfo(self.dtype).max

    def row_bytes(self, size: int) -> int:
        """What a row of `size` elements takes."""
        return size * self.dtype.itemsize


FLOAT16 = CacheFormat("float16", torch.float16)
BFLOAT16 = CacheFormat("bfloat16", torch.bfloat16)
FLOAT32 = CacheFormat("float32", torch.float32)
FP8_E4M3 = CacheFormat("fp8_e4m3", torch.float8_e4m3fn, quantised=True)
FP8_E4M3_FNUZ = CacheFormat("fp8_e4m3_fnuz", torch.float8_e4m3fnuz, quantised=True)  # gfx942's

CACHE_FORMATS = {row.dtype: row for row in (FLOAT16, BFLOAT16, FLOAT32, FP8_E4M3, FP8_E4M3_FNUZ)}
"""By the dtype of k and v."""
