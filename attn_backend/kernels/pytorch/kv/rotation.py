"""The rotation of a compact cache's rows.

It is sums and differences in a fixed order, so a row's bits depend on no other row.
"""

from __future__ import annotations

from functools import cache

import torch

from attn_backend.kv import ROTATION_SIGNS, rotation_block


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Along the last dimension. It lengthens a row by the square root of its block."""
    return _hadamard(rows * _signs(rows.shape[-1], rows.device))


def rotate_back(rows: torch.Tensor) -> torch.Tensor:
    size = rows.shape[-1]
    return _hadamard(rows / rotation_block(size)) * _signs(size, rows.device)


@cache
def _signs(size: int, device: torch.device) -> torch.Tensor:
    block = rotation_block(size)
    signs = [1 - 2 * (ROTATION_SIGNS >> column % block & 1) for column in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device)


def _hadamard(rows: torch.Tensor) -> torch.Tensor:
    for stage in range(rotation_block(rows.shape[-1]).bit_length() - 1):
        low, high = rows.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        rows = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return rows
