"""Plan a step's new tokens and this rank's shard of its context."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    PrefillPrefixLMAttention,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.builder import paged_batch, start_layer
from attn_backend.integrations.vllm.context_parallel_layer import SHARDED, ShardedStep
from attn_backend.integrations.vllm.context_parallel_shard import Shard
from attn_backend.integrations.vllm.limits import Route, build_route, covers, plan_limits
from attn_backend.integrations.vllm.request_scales import RequestScales
from attn_backend.integrations.vllm.support import refusal
from attn_backend.spec import Batch


class _Routes(NamedTuple):
    new_tokens: Route
    context: Route


class ShardedBuilder(AttentionMetadataBuilder[ShardedStep]):
    # The host decides whether a prefill exchanges anything.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._scales = RequestScales(vllm_config.scheduler_config.max_num_seqs, device)
        self._longest_decode = max_decode_query_len(vllm_config)
        page_size = kv_cache_spec.block_size
        new_tokens, context = {}, {}
        for name, layer in get_layers_from_vllm_config(vllm_config, Attention, layer_names).items():
            if isinstance(layer, ChunkedLocalAttention | PrefillPrefixLMAttention):
                raise refusal(f"{type(layer).__name__} {SHARDED}")
            impl = layer.impl
            self._shard = Shard.of(impl, vllm_config)
            new_tokens[name], context[name] = impl.parts(
                layer, page_size, self._scales.for_layer(layer)
            )
            start_layer(layer, context[name].problem, page_size, device)
        self._routes = [
            _Routes(
                build_route(new_tokens, limits, vllm_config, device),
                build_route(context, limits, vllm_config, device),
            )
            for limits in plan_limits(vllm_config)
        ]

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> ShardedStep:
        """vLLM always passes a `common_prefix_len` of 0, and there is no slower way to build."""
        common = common_attn_metadata
        if common.causal is not True:
            raise refusal(f"non-causal attention {SHARDED}")
        self._scales.refresh(common)
        batch = paged_batch(common, common.num_reqs)
        new_tokens, context = self._update(batch, common.max_query_len)
        return ShardedStep(
            new_tokens=new_tokens.launches,
            context=context.launches if self._has_context(common) else None,
            batch=batch,
            longest_query=common.max_query_len,
        )

    def update_draft_decode_metadata(self, metadata: ShardedStep) -> None:
        """The drafter has advanced the lengths in place."""
        self._update(metadata.batch, metadata.longest_query)

    def _update(self, batch: Batch, longest_query: int) -> _Routes:
        assert batch.cu_seqlens_q is not None and batch.seqused_k is not None
        routes = next(each for each in self._routes if covers(each.context.limits, longest_query))
        edges = batch.cu_seqlens_q[: batch.requests + 1]
        for plan in routes.new_tokens.plans:
            plan.update(Batch(requests=batch.requests, cu_seqlens_q=edges, cu_seqlens_k=edges))
        earlier = (batch.seqused_k[: batch.requests] - edges.diff()).clamp_(min=0)
        local = replace(batch, seqused_k=self._shard.held(earlier))
        for plan in routes.context.plans:
            plan.update(local)
        return routes

    def _has_context(self, common: CommonAttentionMetadata) -> bool:
        """All ranks must agree, and so must every step that one decode graph replays."""
        if common.max_query_len <= self._longest_decode or common.seq_lens_cpu_upper_bound is None:
            return True
        queries = common.query_start_loc_cpu[: common.num_reqs + 1].diff()
        return bool((common.seq_lens_cpu_upper_bound[: common.num_reqs] > queries).any())
