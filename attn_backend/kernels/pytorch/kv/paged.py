"""Keys in the pages that a block table lists."""

from __future__ import annotations

import torch

from attn_backend.spec import Batch, Problem


def find(
    batch: Batch, problem: Problem, request: torch.Tensor, position: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    assert batch.block_table is not None and problem.page_size is not None
    pages = batch.block_table[request, position // problem.page_size]
    return pages.long(), position % problem.page_size
