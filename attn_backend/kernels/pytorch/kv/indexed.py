"""Keys in the slots that each query lists."""

from __future__ import annotations

import torch

from attn_backend.spec import Batch, Problem


def find(
    batch: Batch, problem: Problem, request: torch.Tensor, position: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    assert batch.indices is not None and problem.page_size is not None
    slots = batch.indices[request, position].long()
    return slots // problem.page_size, slots % problem.page_size
