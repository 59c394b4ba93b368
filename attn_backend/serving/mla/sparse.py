"""A step of sparse MLA, in which every token is a request of its own to the kernels."""

from __future__ import annotations

import torch

from attn_backend.kernels.indexer import Tokens
from attn_backend.spec import Batch


class TokenTable:
    """Each token's request and length, at fixed addresses, so that a graph can replay a step."""

    def __init__(self, max_tokens: int, page_size: int, device: torch.device) -> None:
        self._page_size = page_size
        self._numbers = torch.arange(max_tokens, dtype=torch.int32, device=device)
        self._requests, self._lengths = torch.zeros(2, max_tokens, dtype=torch.int32, device=device)

    def update(self, batch: Batch, count: int, longest: int) -> Tokens:
        """`batch` is paged. Those of the `count` tokens that belong to no request see no key."""
        assert batch.cu_seqlens_q is not None and batch.seqused_k is not None
        assert batch.block_table is not None
        ends, numbers = batch.cu_seqlens_q[1 : batch.requests + 1], self._numbers[:count]
        requests, lengths = self._requests[:count], self._lengths[:count]
        torch.searchsorted(ends, numbers, right=True, out_int32=True, out=requests)
        requests.clamp_(max=batch.requests - 1)
        to_come = ends[requests] - numbers - 1
        torch.sub(batch.seqused_k[requests], to_come, out=lengths)
        lengths.masked_fill_(to_come < 0, 0).clamp_(0, longest)
        return Tokens(requests, lengths, batch.block_table, self._page_size, longest)
