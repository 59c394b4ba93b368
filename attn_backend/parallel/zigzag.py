"""Which tokens each rank holds.

A document is cut into two chunks per rank, and rank r holds the r-th from either end. An early
chunk sees few keys under a causal mask and a late one many, so all ranks get the same work.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

# A table that was cached under inference mode could not be saved for a later backward pass.
_for_any_mode = torch.inference_mode(False)


class Chunk(NamedTuple):
    tokens: range  # in the whole batch, flattened
    first_row: int  # in its rank's shard, flattened

    def rows(self, tokens: range) -> range:
        """Where some of its tokens lie in the shard."""
        shift = self.first_row - self.tokens.start
        return range(tokens.start + shift, tokens.stop + shift)


@dataclass(frozen=True)
class Zigzag:
    lengths: tuple[int, ...]  # of the documents
    ranks: int
    padded: bool
    """A padded batch cuts all its documents alike, so that a shard is padded too."""

    @cached_property
    def chunks(self) -> list[list[tuple[Chunk, Chunk]]]:
        """For each rank and document, the early and the late chunk."""
        count = 2 * self.ranks
        chunks: list[list[tuple[Chunk, Chunk]]] = [[] for _ in range(self.ranks)]
        rows = [0] * self.ranks
        start = 0
        for length in self.lengths:
            # Spare tokens are dealt in turn, or short documents would all land on one rank.
            turn = 0 if self.padded else start
            sizes = (length // count + ((i - turn) % count < length % count) for i in range(count))
            spans = [range(*edges) for edges in pairwise(accumulate(sizes, initial=start))]
            for rank in range(self.ranks):
                early, late = spans[rank], spans[-1 - rank]
                chunks[rank].append(
                    (Chunk(early, rows[rank]), Chunk(late, rows[rank] + len(early)))
                )
                rows[rank] += len(early) + len(late)
            start += length
        return chunks

    @cached_property
    @_for_any_mode
    def tokens(self) -> list[torch.Tensor]:
        """For each rank, the tokens that it holds, in its order."""
        return [indices(chunk.tokens for pair in own for chunk in pair) for own in self.chunks]

    @cached_property
    def sizes(self) -> list[int]:
        """How many tokens each rank holds."""
        return [len(tokens) for tokens in self.tokens]

    @cached_property
    @_for_any_mode
    def by_rank(self) -> torch.Tensor:
        """The token in each row of all shards laid end to end."""
        return torch.cat(self.tokens)

    @cached_property
    @_for_any_mode
    def by_token(self) -> torch.Tensor:
        """The inverse of `by_rank`."""
        return self.by_rank.argsort()


@lru_cache(maxsize=8)
def zigzag(lengths: tuple[int, ...], ranks: int, padded: bool) -> Zigzag:
    """One `Zigzag` for all layers of a step, so that they share its tables."""
    return Zigzag(lengths, ranks, padded)


def indices(spans: Iterable[range]) -> torch.Tensor:
    """The spans laid end to end, as int64 on the CPU."""
    pieces = [torch.arange(span.start, span.stop, device="cpu") for span in spans if span]
    return torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.int64, device="cpu")
