"""Attention on keys and values that are projected out of the latent, which suits long queries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from attn_backend.kernels.merge_states import compile_merge, merge_into
from attn_backend.keywords import new_lse
from attn_backend.plan import Plan
from attn_backend.serving.context_parallel import Shard
from attn_backend.serving.mla.chunks import Chunk, cut_context
from attn_backend.serving.plans import self_attention_batch
from attn_backend.serving.settings import EngineSettings
from attn_backend.serving.transfer import int32_on
from attn_backend.spec import FP8S, Batch, Problem, Scoring

_CHUNK_STEPS = 4
"""A chunk holds this many times a step's tokens, so that one setting bounds prefill's memory."""

Expand = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From rows of the cache, [tokens, latent + rotary], to K and V."""


class _DeviceChunk(NamedTuple):
    rows: slice
    batch: Batch
    pages: torch.Tensor
    unfilled: torch.Tensor  # bool [tokens of those pages, 1]


@dataclass(frozen=True)
class ExpandedStep:
    """A step's long requests: their new tokens, already planned, and their context in chunks."""

    new_tokens: Plan
    context: Plan
    chunks: list[_DeviceChunk]
    shard: Shard

    def attend_new(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring, out: torch.Tensor
    ) -> torch.Tensor | None:
        """Returns the LSE, if there is context to add."""
        lse = new_lse(q) if self.chunks else None
        self.new_tokens.run(q, k, v, scoring, out=out, lse=lse)
        return lse

    def add_context(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        expand: Expand,
        scoring: Scoring,
        out: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        """Merge attention over each chunk into `out` and `lse`."""
        for chunk in self.chunks:
            rows = chunk.rows
            part, part_lse = torch.empty_like(out[rows]), new_lse(q[rows])
            self.context.update(chunk.batch)
            self.context.run(
                q[rows], *expand(self._read(cache, chunk)), scoring, out=part, lse=part_lse
            )
            merge_into(out[rows], lse[:, rows], part, part_lse)

    def _read(self, cache: torch.Tensor, chunk: _DeviceChunk) -> torch.Tensor:
        stored = cache.view(torch.uint8) if cache.dtype in FP8S else cache
        tokens = self.shard.gather(stored.index_select(0, chunk.pages).flatten(0, 1))
        # No query sees unfilled slots, but a projection that quantises its input would take its
        # scale from whatever they hold.
        return tokens.masked_fill_(chunk.unfilled, 0).view(cache.dtype)


class ExpandedPlanner:
    def __init__(
        self,
        problem: Problem,
        page_size: int,
        settings: EngineSettings,
        shard: Shard,
        max_chunk_tokens: int,
    ) -> None:
        """The engine has left memory for the K and V of `max_chunk_tokens`."""
        limits, self._device = settings.mixed_limits, settings.device
        self._new_tokens = settings.build_plan(problem, limits)
        self._context = settings.build_plan(replace(problem, window=(-1, -1)), limits)
        self._shard = shard
        self._page_tokens = page_size * shard.ranks
        self._offsets = torch.arange(self._page_tokens, dtype=torch.int32, device=self._device)
        chunk_tokens = min(max_chunk_tokens, _CHUNK_STEPS * limits.tokens)
        self._chunk_pages = max(chunk_tokens // self._page_tokens, 1)
        compile_merge(problem.value_size, problem.out_dtype, self._device)

    def update(
        self, batch: Batch, first: int, query_starts: torch.Tensor, seq_lens: torch.Tensor
    ) -> ExpandedStep:
        """Plan the requests from `first` on. The last two are `batch`'s lengths on the host."""
        assert batch.block_table is not None
        starts = query_starts.numpy()[: batch.requests + 1]
        first_rows = (starts - starts[first]).clip(min=0)
        contexts = seq_lens.numpy()[: batch.requests] - np.diff(starts)
        contexts[:first] = 0

        (cu_seqlens,) = int32_on(self._device, first_rows)
        self._new_tokens.update(self_attention_batch(batch.requests, cu_seqlens))
        chunks = [
            self._to_device(chunk, batch.block_table)
            for chunk in cut_context(first_rows, contexts, self._page_tokens, self._chunk_pages)
        ]
        return ExpandedStep(self._new_tokens, self._context, chunks, self._shard)

    def _to_device(self, chunk: Chunk, block_table: torch.Tensor) -> _DeviceChunk:
        cu_seqlens_q, cu_seqlens_k, seqused_k, owners, columns, filled = int32_on(
            self._device, *chunk[1:]
        )
        batch = Batch(
            requests=len(seqused_k),
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_k=seqused_k,
        )
        unfilled = (self._offsets >= filled[:, None]).view(-1, 1)
        return _DeviceChunk(chunk.rows, batch, block_table[owners, columns], unfilled)
