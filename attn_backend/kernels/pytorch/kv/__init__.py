"""The family's key sources and cache formats, by the names that `attn_backend.kv` gives them.

Each has the functions of the protocol below.
"""

from __future__ import annotations

from typing import Protocol

import torch

from attn_backend.kernels.pytorch.kv import contiguous, fp8, indexed, paged, unquantised
from attn_backend.kernels.pytorch.kv.latent import LatentRows
from attn_backend.kernels.pytorch.kv.scaled import ScaledRows
from attn_backend.kv import CacheFormat, KeySource, LatentFormat
from attn_backend.spec import Batch, Problem

Index = tuple[torch.Tensor, ...]
"""Into the dimensions of a tensor that come before its heads."""


class KeyFinder(Protocol):
    def find(
        self, batch: Batch, problem: Problem, request: torch.Tensor, position: torch.Tensor
    ) -> Index:
        """Where each of `request` [tiles, 1] has its stored keys `position` [tiles, keys]."""


class Format(Protocol):
    def load(self, tensor: torch.Tensor, index: Index) -> torch.Tensor:
        """The indexed tokens, still rotated and before their descale, in any float dtype."""

    def store(
        self, cache: torch.Tensor, index: Index, tokens: torch.Tensor, descale: torch.Tensor | None
    ) -> None:
        """`tokens` are [tokens, heads, columns], and `descale` is one value or [heads]."""


_SOURCES: dict[str, KeyFinder] = {"contiguous": contiguous, "paged": paged, "indexed": indexed}
_FORMATS: dict[str, Format] = {
    "float16": unquantised,
    "bfloat16": unquantised,
    "float32": unquantised,
    "fp8_e4m3": fp8,
    "fp8_e4m3_fnuz": fp8,
    "fp8_e5m2": fp8,
}


def finder_for(source: KeySource) -> KeyFinder:
    return _SOURCES[source.name]


def format_for(cache_format: CacheFormat) -> Format:
    if isinstance(cache_format, LatentFormat):
        return LatentRows(cache_format)
    return ScaledRows(cache_format) if cache_format.scaled else _FORMATS[cache_format.name]
