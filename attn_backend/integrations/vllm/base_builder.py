"""What the metadata builders share."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, TypeVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.scale_factor import batch_factors
from attn_backend.integrations.vllm.settings import engine_settings
from attn_backend.serving.plans import LayerSpec
from attn_backend.serving.request_scales import RequestScales
from attn_backend.spec import Batch

Metadata = TypeVar("Metadata")


class GraphBuilder(AttentionMetadataBuilder[Metadata]):
    """What vLLM may capture. It takes the least that any of a model's builders allows."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        """A decode graph replays any queries that its plan covers."""
        return int(max_decode_query_len(vllm_config))


class BaseBuilder(GraphBuilder[Metadata]):
    """vLLM makes one for each group of layers that share a block table and a backend class."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        by_name = vllm_config.compilation_config.static_forward_context
        layers = [by_name[name] for name in layer_names]
        self._settings = engine_settings(vllm_config, device)
        # Under chunked local attention, vLLM makes a request of each chunk that queries touch.
        self._chunk_size: int | None = getattr(layers[0], "attention_chunk_size", None)
        self._max_requests = self._settings.max_requests
        if self._chunk_size:
            whole_chunks = self._settings.max_tokens // self._chunk_size
            self._max_requests = 2 * self._max_requests + whole_chunks
        self._scales = RequestScales(self._max_requests, device)
        for layer in layers:
            layer.impl.warm_up(layer, kv_cache_spec.block_size)
        self._build_plans(layers)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        """vLLM always passes a `common_prefix_len` of 0, and there is no slower way to build."""
        common, current = common_attn_metadata, batch_factors.get()
        if current is None:
            factors = None
        elif self._chunk_size:
            factors = current.at(common.query_start_loc_cpu.numpy()[: common.num_reqs])
        else:
            factors = current.factors
        self._scales.update(factors)
        return self._plan_step(common)

    @abstractmethod
    def _build_plans(self, layers: list[Any]) -> None:
        """Compile and allocate all that steps will need, or refuse the layers."""

    @abstractmethod
    def _plan_step(self, common: CommonAttentionMetadata) -> Metadata:
        """Update the plans for a step whose request scales are in place."""

    def _spec(self, layer: Any) -> LayerSpec:
        """`layer`'s attention over its cache.

        A drafter takes no request scales, since its graphs replay with no `build` to update them.
        The target still verifies every token.
        """
        scales = None if layer.is_draft_layer else self._scales.tensor
        problem = layer.impl.problem(layer, self.kv_cache_spec.block_size)
        return LayerSpec(problem, layer.impl.scoring(layer, scales))


def paged_batch(common: CommonAttentionMetadata) -> Batch:
    return Batch(
        requests=common.num_reqs,
        cu_seqlens_q=common.query_start_loc,
        seqused_k=common.seq_lens,
        block_table=common.block_table_tensor,
    )
