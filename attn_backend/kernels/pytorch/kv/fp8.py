"""Rows of FP8. They are indexed as bytes, since PyTorch cannot index FP8 on every device."""

from __future__ import annotations

import torch

from attn_backend.kv import CACHE_FORMATS


def load(tensor: torch.Tensor, index: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return tensor.view(torch.uint8)[index].view(tensor.dtype)


def store(
    cache: torch.Tensor,
    index: tuple[torch.Tensor, ...],
    tokens: torch.Tensor,
    descale: torch.Tensor | None,
) -> None:
    scaled = tokens.float() if descale is None else tokens.float() / descale.reshape(-1, 1)
    largest = CACHE_FORMATS[cache.dtype].largest
    codes = scaled.clamp(-largest, largest).to(cache.dtype)
    cache.view(torch.uint8)[index] = codes.view(torch.uint8)
