"""Attention on keys and values that are projected out of the latent, as long queries prefer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.utils.torch_utils import async_tensor_h2d

from attn_backend.integrations.vllm.context_parallel_shard import Shard
from attn_backend.integrations.vllm.limits import build_plan, plan_limits
from attn_backend.integrations.vllm.mla.chunks import Chunk, cut_context
from attn_backend.kernels.merge_states import compile_merge, merge_into
from attn_backend.keywords import new_lse
from attn_backend.plan import Plan
from attn_backend.spec import FP8S, Batch, Problem, Scoring

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata

_CHUNK_STEPS = 4
"""A chunk's keys, in steps' worth of tokens, so that one setting bounds all of prefill's memory."""

Expand = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From rows of the cache, [tokens, latent + rotary], to K and V."""


class _Context(NamedTuple):
    rows: slice
    batch: Batch
    pages: torch.Tensor
    unfilled: torch.Tensor  # bool [tokens of those pages, 1]


@dataclass(frozen=True)
class Prefill:
    """A step's long requests: their new tokens, already planned, and their context in chunks."""

    new_tokens: Plan
    context: Plan
    chunks: list[_Context]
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

    def _read(self, cache: torch.Tensor, chunk: _Context) -> torch.Tensor:
        stored = cache.view(torch.uint8) if cache.dtype in FP8S else cache
        tokens = self.shard.whole(stored.index_select(0, chunk.pages).flatten(0, 1))
        # No query sees these, but a projection that quantises its input takes their maximum.
        return tokens.masked_fill_(chunk.unfilled, 0).view(cache.dtype)


class PrefillPlanner:
    def __init__(
        self,
        problem: Problem,
        page_size: int,
        shard: Shard,
        config: VllmConfig,
        device: torch.device,
    ) -> None:
        limits = plan_limits(config)[-1]
        self._new_tokens = build_plan(problem, limits, config, device)
        self._context = build_plan(replace(problem, window=(-1, -1)), limits, config, device)
        self._shard = shard
        self._page_tokens = page_size * shard.ranks
        self._places = torch.arange(self._page_tokens, dtype=torch.int32, device=device)
        # vLLM's memory profile leaves room for the projection of this many tokens. K is a copy.
        profiled = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        keys = min(profiled // 2, _CHUNK_STEPS * limits.tokens)
        self._chunk_pages = max(keys // self._page_tokens, 1)
        compile_merge(problem.value_size, problem.out_dtype, device)

    def update(self, common: CommonAttentionMetadata, first: int) -> Prefill:
        """Plan the requests from `first` on. Their lengths are exact on the host."""
        count = common.num_reqs
        starts = common.query_start_loc_cpu.numpy()[: count + 1]
        first_rows = (starts - starts[first]).clip(min=0)
        contexts = common.seq_lens_cpu_upper_bound.numpy()[:count] - np.diff(starts)
        contexts[:first] = 0

        (edges,) = self._to_device(first_rows)
        self._new_tokens.update(Batch(requests=count, cu_seqlens_q=edges, cu_seqlens_k=edges))
        chunks = [
            self._locate(chunk, common.block_table_tensor)
            for chunk in cut_context(first_rows, contexts, self._page_tokens, self._chunk_pages)
        ]
        return Prefill(self._new_tokens, self._context, chunks, self._shard)

    def _locate(self, chunk: Chunk, block_table: torch.Tensor) -> _Context:
        cu_seqlens_q, cu_seqlens_k, seqused_k, owners, columns, filled = self._to_device(*chunk[1:])
        batch = Batch(
            requests=len(seqused_k),
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_k=seqused_k,
        )
        unfilled = (self._places >= filled[:, None]).view(-1, 1)
        return _Context(chunk.rows, batch, block_table[owners, columns], unfilled)

    def _to_device(self, *arrays: np.ndarray) -> tuple[torch.Tensor, ...]:
        """In one copy, which does not wait for the device."""
        joined = async_tensor_h2d(np.concatenate(arrays, dtype=np.int32), self._places.device)
        return joined.split([len(array) for array in arrays])
