"""Split each step between the two forms of MLA, and plan both once for all layers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonDecodeMetadata,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.builder import paged_batch
from attn_backend.integrations.vllm.context_parallel_shard import Shard
from attn_backend.integrations.vllm.mla.expanded import PrefillPlanner
from attn_backend.integrations.vllm.mla.latent import (
    LatentPlanner,
    LeadingRequests,
    ShardedLatentPlanner,
)
from attn_backend.integrations.vllm.mla.layer import MlaLayer, MlaStep
from attn_backend.integrations.vllm.request_scales import RequestScales
from attn_backend.integrations.vllm.support import refusal, serving_family
from attn_backend.kernels.cards import describe

logger = init_logger("vllm.attn_backend")

LONGEST_LATENT_QUERY = 128
"""For each head, a latent key costs 1,088 products per query. An expanded one costs 320, after
131,072 to project it. The two meet at 170 queries."""


class MlaBuilder(AttentionMetadataBuilder[MlaStep]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # The host counts a prefill's chunks.
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        context = vllm_config.compilation_config.static_forward_context
        layers = [context[name] for name in layer_names]
        if len({layer.impl.expanded_problem for layer in layers}) > 1:
            raise refusal("MLA layers of different head sizes in one cache group")
        impl: MlaLayer = layers[0].impl
        page_size, shard = kv_cache_spec.block_size, Shard.of(impl, vllm_config)
        self._scales = RequestScales(vllm_config.scheduler_config.max_num_seqs, device)

        self._longest_latent: int | None = None
        self._prefill: PrefillPlanner | None = None
        if all(map(_can_expand, layers)):
            # Over a shard, each of a request's queries would read the keys anew.
            shortest = LONGEST_LATENT_QUERY if shard.ranks == 1 else 1
            self._longest_latent = max(shortest, max_decode_query_len(vllm_config))
            self._prefill = PrefillPlanner(
                impl.expanded_problem, page_size, shard, vllm_config, device
            )
        elif vllm_config.attention_config.use_prefill_query_quantization:
            raise refusal("use_prefill_query_quantization where prefill runs on the latent cache")

        problem = impl.latent_problem(page_size)
        arguments = (problem, self._longest_latent, self._scales.tensor, vllm_config)
        self._latent = (
            ShardedLatentPlanner(*arguments, shard)
            if shard.ranks > 1
            else LatentPlanner(*arguments)
        )
        self._scorings = {}
        for layer in layers:
            scales = self._scales.for_layer(layer)
            latent_scales = None if scales is None else self._latent.scales
            self._scorings[layer.impl] = layer.impl.scorings(layer, latent_scales, scales)
        impl.warm_up(layers[0], page_size)
        logger.info_once(
            "attn_backend serves MLA with its %s kernels for decode and %s for prefill on %s.",
            serving_family(problem, device).name,
            serving_family(impl.expanded_problem if self._prefill else problem, device).name,
            describe(device).name,
        )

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
    ) -> MlaStep:
        """vLLM always passes a `common_prefix_len` of 0, and there is no slower way to build."""
        common = common_attn_metadata
        if common.causal is not True:
            raise refusal("non-causal MLA")
        self._scales.refresh(common)
        leading = self._leading(common)
        count, expanded = leading.batch.requests, None
        if self._prefill is not None and count < common.num_reqs:
            expanded = self._prefill.update(common, first=count)
        return MlaStep(
            num_reqs=common.num_reqs,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            num_actual_tokens=common.num_actual_tokens,
            query_start_loc=common.query_start_loc,
            slot_mapping=common.slot_mapping,
            num_decodes=count,
            num_decode_tokens=leading.tokens,
            num_prefills=common.num_reqs - count,
            # vLLM reads these lengths only to leave out rows without keys, as our LSE does.
            decode=MLACommonDecodeMetadata(
                common.block_table_tensor, common.seq_lens[:count], dcp_tot_seq_lens=None
            ),
            leading=leading,
            latent=self._latent.update(leading) if count else None,
            expanded=expanded,
            scorings=self._scorings,
        )

    def update_draft_decode_metadata(self, metadata: MlaStep) -> None:
        """The drafter has advanced the lengths in place."""
        self._latent.update(metadata.leading)

    def _leading(self, common: CommonAttentionMetadata) -> LeadingRequests:
        """vLLM puts a step's short requests first."""
        count, tokens, longest = common.num_reqs, common.num_actual_tokens, common.max_query_len
        if self._longest_latent is not None and longest > self._longest_latent:
            starts = common.query_start_loc_cpu.numpy()[: count + 1]
            lengths = np.diff(starts)
            if (too_long := lengths > self._longest_latent).any():
                count = int(too_long.argmax())
                tokens = int(starts[count])
            longest = int(lengths[:count].max(initial=1))
        batch = paged_batch(common, count)
        return LeadingRequests(batch, tokens, longest)


def _can_expand(layer: Any) -> bool:
    """Otherwise every request attends on the latent cache, which is right but slower."""
    return (
        # A request's bits must not depend on which form serves it.
        not envs.VLLM_BATCH_INVARIANT
        # Other classes, such as Kimi-K3's, would hand the expanded form to vLLM's kernels.
        and isinstance(layer, MLAAttention)
        # A LoRA adapter on this projection follows the step's tokens, and context has none.
        and not hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora")
    )
