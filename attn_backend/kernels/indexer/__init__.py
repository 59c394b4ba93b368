"""Sparse MLA's indexer, which picks the keys that each query attends to."""

from __future__ import annotations

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.indexer.cuda import CudaIndexer
from attn_backend.kernels.indexer.interface import Indexer
from attn_backend.kernels.indexer.pytorch import TorchIndexer
from attn_backend.kernels.selection import FAMILIES, families_on


def indexer_for(family: str, device: torch.device, heads: int) -> Indexer:
    """Beside attention on `family`. The `triton` family takes that of the card's own."""
    card = describe(device)
    chosen = FAMILIES[families_on(card)[0] if family == "triton" else family]
    if isinstance(chosen, CudaFamily):
        return CudaIndexer(chosen.target(card), device, heads)
    return TorchIndexer()
