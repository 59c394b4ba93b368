"""Rows of float16, bfloat16 or float32, stored as they come."""

from __future__ import annotations

import torch


def load(tensor: torch.Tensor, index: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return tensor[index]


def store(
    cache: torch.Tensor,
    index: tuple[torch.Tensor, ...],
    tokens: torch.Tensor,
    descale: torch.Tensor | None,
) -> None:
    cache[index] = tokens
