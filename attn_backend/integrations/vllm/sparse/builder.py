"""The metadata builders of sparse MLA layers, and of their indexers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionMetadata,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.base_builder import BaseBuilder, GraphBuilder, paged_batch
from attn_backend.integrations.vllm.sparse.layer import SparseStep
from attn_backend.integrations.vllm.support import log_family
from attn_backend.kernels.indexer import Tokens
from attn_backend.serving.mla.sparse import TokenTable
from attn_backend.serving.plans import PlanSet
from attn_backend.spec import Batch, Limits


def _longest(common: CommonAttentionMetadata, config: VllmConfig) -> int:
    """A graph of decodes is replayed at any length."""
    decodes = common.max_query_len <= max_decode_query_len(config)
    return int(config.model_config.max_model_len if decodes else common.max_seq_len)


class SparseBuilder(BaseBuilder[SparseStep]):
    def update_draft_decode_metadata(self, metadata: SparseStep) -> None:
        """A drafter advances its lengths in place, so planning again can be part of its graph."""
        self._update(metadata.batch, metadata.num_actual_tokens, metadata.tokens.longest)

    def _build_plans(self, layers: list[Any]) -> None:
        tokens, page_size = self._settings.max_tokens, self.kv_cache_spec.block_size
        self._table = TokenTable(tokens, page_size, self.device)
        self._slots = layers[0].impl.new_slots()
        self._counts = torch.zeros(tokens, dtype=torch.int32, device=self.device)
        self._token_scales = torch.ones(tokens, dtype=torch.float32, device=self.device)
        specs = {
            layer.impl: self._spec(layer).with_request_scales(self._token_scales)
            for layer in layers
        }
        for spec in specs.values():
            log_family(spec.problem, self.device)
        limits = Limits(requests=tokens, tokens=tokens, query_len=1)
        self._plans = PlanSet(specs, limits, replace(self._settings, share_prefixes=False))

    def _plan_step(self, common: CommonAttentionMetadata) -> SparseStep:
        batch, count = paged_batch(common), common.num_actual_tokens
        tokens = self._update(batch, count, _longest(common, self.vllm_config))
        return SparseStep(self._plans.launches, batch, tokens, self._slots[:count], count)

    def _update(self, batch: Batch, count: int, longest: int) -> Tokens:
        tokens = self._table.update(batch, count, longest)
        torch.index_select(self._scales.tensor, 0, tokens.requests, out=self._token_scales[:count])
        torch.clamp(tokens.lengths, max=self._slots.shape[1], out=self._counts[:count])
        self._plans.update(Batch(requests=count, indices=self._slots, seqused_k=self._counts))
        return tokens


@dataclass
class IndexerStep(AttentionMetadata):
    batch: Batch
    tokens: Tokens


class IndexerBuilder(GraphBuilder[IndexerStep]):
    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._table = TokenTable(tokens, kv_cache_spec.block_size, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> IndexerStep:
        common = common_attn_metadata
        batch, longest = paged_batch(common), _longest(common, self.vllm_config)
        return IndexerStep(batch, self._table.update(batch, common.num_actual_tokens, longest))

    def update_draft_decode_metadata(self, metadata: IndexerStep) -> None:
        self._table.update(metadata.batch, len(metadata.tokens.lengths), metadata.tokens.longest)
