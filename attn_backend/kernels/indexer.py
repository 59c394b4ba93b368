"""Sparse MLA's indexer, which picks the keys that each query attends to, and its cache of keys."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch

from attn_backend.spec import FP8

COLUMNS = 128  # of a head of q, and of a key
MOST_HEADS = 64


class Tokens(NamedTuple):
    """A step's queries. Tensors are int32."""

    requests: torch.Tensor  # [>= tokens]: each one's row of the block table
    lengths: torch.Tensor  # [>= tokens]: the keys that each sees; 0 for padding
    block_table: torch.Tensor
    page_size: int
    longest: int
    """An upper bound on `lengths`."""


class Indexer(Protocol):
    def pick(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        keys: torch.Tensor,
        tokens: Tokens,
        positions: torch.Tensor,
    ) -> None:
        """Fill `positions` [tokens, k] with those of each token's k best keys, ascending, then -1.

        A key's score is the sum over the heads of `weight * max(q . key, 0)`, and an earlier key
        wins a tie. `q` is e4m3 [tokens, heads, 128], and `weights` float32 [tokens, heads].
        """

    def locate(self, positions: torch.Tensor, tokens: Tokens, slots: torch.Tensor) -> None:
        """Fill `slots` with where `positions` lie in a paged cache, or -1."""


def split_pages(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The e4m3 codes [pages, page_size, 128] and the scales [pages, page_size] of a cache of keys.

    It is uint8 [pages, page_size, 132], but a page holds all of its codes ahead of its scales.
    """
    codes, scales = keys.flatten(1).tensor_split([keys.shape[1] * COLUMNS], dim=1)
    return codes.view(FP8).unflatten(1, (-1, COLUMNS)), scales.view(torch.float32)
