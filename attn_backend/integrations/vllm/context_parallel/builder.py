"""The metadata builder of ordinary layers whose cache is sharded."""

from __future__ import annotations

from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    PrefillPrefixLMAttention,
)
from vllm.v1.attention.backend import CommonAttentionMetadata

from attn_backend.integrations.vllm.base_builder import BaseBuilder, paged_batch
from attn_backend.integrations.vllm.context_parallel.group import shard_of
from attn_backend.integrations.vllm.context_parallel.layer import SHARDED, ShardedStep
from attn_backend.integrations.vllm.support import log_family, refusal
from attn_backend.serving.context_parallel import ShardedPlanner, over_context


class ShardedBuilder(BaseBuilder[ShardedStep]):
    """Prefills get no full graph, since the host decides whether they exchange anything."""

    def update_draft_decode_metadata(self, metadata: ShardedStep) -> None:
        """The drafter has advanced the lengths in place."""
        self._planner.update(metadata.batch, metadata.longest_query)

    def _build_plans(self, layers: list[Attention]) -> None:
        for layer in layers:
            if isinstance(layer, ChunkedLocalAttention | PrefillPrefixLMAttention):
                raise refusal(f"{type(layer).__name__} {SHARDED}")
            if (size := layer.head_size_v).bit_count() != 1:
                raise refusal(f"heads of {size} {SHARDED}; vLLM combines only powers of two")
        shard = shard_of(layers[0].impl, self.vllm_config)
        specs = {layer.layer_name: self._spec(layer) for layer in layers}
        for spec in specs.values():
            log_family(over_context(spec, shard.ranks).problem, self.device)
        self._planner = ShardedPlanner(specs, shard, self._settings)

    def _plan_step(self, common: CommonAttentionMetadata) -> ShardedStep:
        if common.causal is not True:
            raise refusal(f"non-causal attention {SHARDED}")
        batch = paged_batch(common)
        new_tokens, context = self._planner.update(batch, common.max_query_len)
        return ShardedStep(
            new_tokens=new_tokens,
            context=context if self._has_context(common) else None,
            batch=batch,
            longest_query=common.max_query_len,
        )

    def _has_context(self, common: CommonAttentionMetadata) -> bool:
        """All ranks must agree, and so must every step that one decode graph replays."""
        lengths = common.seq_lens_cpu_upper_bound
        if common.max_query_len <= self._settings.max_decode_query_len or lengths is None:
            return True
        queries = common.query_start_loc_cpu[: common.num_reqs + 1].diff()
        return bool((lengths[: common.num_reqs] > queries).any())
