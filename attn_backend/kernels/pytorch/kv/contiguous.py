"""Keys in consecutive rows of a padded or a packed tensor."""

from __future__ import annotations

import torch

from attn_backend.spec import Batch, Problem


def find(
    batch: Batch, problem: Problem, request: torch.Tensor, position: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return (request, position) if batch.cu_seqlens_k is None else (position,)
