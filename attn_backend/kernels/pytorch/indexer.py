"""The indexer in PyTorch. It reads the lengths on the host."""

from __future__ import annotations

import torch

from attn_backend.kernels.indexer import Tokens, split_pages
from attn_backend.kernels.pytorch.kv import fp8


class TorchIndexer:
    def pick(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        keys: torch.Tensor,
        tokens: Tokens,
        positions: torch.Tensor,
    ) -> None:
        codes, scales = split_pages(keys)
        positions.fill_(-1)
        for token, length in enumerate(tokens.lengths[: len(q)].tolist()):
            pages = tokens.block_table[tokens.requests[token], : -(-length // tokens.page_size)]
            seen = fp8.load(codes, (pages.long(),)).flatten(0, 1)[:length].float()
            scores = (seen @ q[token].float().T).relu() @ weights[token]
            scores *= scales[pages.long()].flatten()[:length]
            best = scores.argsort(descending=True, stable=True)[: positions.shape[1]]
            positions[token, : len(best)] = best.sort().values

    def locate(self, positions: torch.Tensor, tokens: Tokens, slots: torch.Tensor) -> None:
        count = len(positions)
        seen = (positions >= 0) & (positions < tokens.lengths[:count, None])
        columns = positions.where(seen, 0) // tokens.page_size
        pages = tokens.block_table[tokens.requests[:count, None], columns]
        slots.copy_((pages * tokens.page_size + positions % tokens.page_size).where(seen, -1))
