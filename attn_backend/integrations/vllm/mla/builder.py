"""The metadata builder of MLA layers, which plans both of their forms."""

from __future__ import annotations

from typing import Any

from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonDecodeMetadata,
    MLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import CommonAttentionMetadata

from attn_backend.integrations.vllm.base_builder import BaseBuilder, paged_batch
from attn_backend.integrations.vllm.context_parallel.group import shard_of
from attn_backend.integrations.vllm.mla.layer import MlaStep
from attn_backend.integrations.vllm.support import log_mla_families, refusal
from attn_backend.serving.context_parallel import Shard
from attn_backend.serving.mla.expanded import ExpandedPlanner
from attn_backend.serving.mla.latent import LatentPlanner, ShardedLatentPlanner
from attn_backend.serving.mla.split import latent_requests, max_latent_query_len
from attn_backend.serving.plans import Layers
from attn_backend.spec import Problem, Scoring


class MlaBuilder(BaseBuilder[MlaStep]):
    """Prefills get no full graph, since the host counts their chunks."""

    def update_draft_decode_metadata(self, metadata: MlaStep) -> None:
        """The drafter has advanced the lengths in place."""
        self._latent.update(metadata.latent_requests)

    def _build_plans(self, layers: list[Any]) -> None:
        if len({layer.impl.expanded_problem for layer in layers}) > 1:
            raise refusal("MLA layers of different head sizes in one cache group")
        impl = layers[0].impl
        shard = shard_of(impl, self.vllm_config)
        # By `impl`, since vLLM does not tell `forward_mha` its layer.
        specs = {layer.impl: self._spec(layer) for layer in layers}
        self._expanded_scorings = {
            key: Scoring(softmax_scale=key.scale, request_scales=spec.scoring.request_scales)
            for key, spec in specs.items()
        }

        self._max_latent_query_len: int | None = None
        self._expanded: ExpandedPlanner | None = None
        if all(map(_can_expand, layers)):
            self._max_latent_query_len = max_latent_query_len(shard, self._settings)
            self._expanded = self._expanded_planner(impl.expanded_problem, shard)
        elif self.vllm_config.attention_config.use_prefill_query_quantization:
            raise refusal("use_prefill_query_quantization where prefill runs on the latent cache")
        self._latent = self._latent_planner(specs, shard)
        latent = specs[impl].problem
        log_mla_families(latent, impl.expanded_problem if self._expanded else latent, self.device)

    def _plan_step(self, common: CommonAttentionMetadata) -> MlaStep:
        if common.causal is not True:
            raise refusal("non-causal MLA")
        batch, starts = paged_batch(common), common.query_start_loc_cpu
        leading = latent_requests(
            batch,
            common.num_actual_tokens,
            common.max_query_len,
            starts,
            self._max_latent_query_len,
        )
        count, expanded = leading.batch.requests, None
        if self._expanded is not None and count < batch.requests:
            # For a prefill, this bound is its exact length.
            expanded = self._expanded.update(batch, count, starts, common.seq_lens_cpu_upper_bound)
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
            latent_requests=leading,
            latent=self._latent.update(leading) if count else None,
            expanded=expanded,
            expanded_scorings=self._expanded_scorings,
        )

    def _expanded_planner(self, problem: Problem, shard: Shard) -> ExpandedPlanner:
        # vLLM's memory profile leaves room to project this many tokens. A chunk takes half, since
        # K is a copy of the projection.
        room = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(self.vllm_config)
        page_size = self.kv_cache_spec.block_size
        return ExpandedPlanner(problem, page_size, self._settings, shard, room // 2)

    def _latent_planner(self, layers: Layers, shard: Shard) -> LatentPlanner | ShardedLatentPlanner:
        longest, settings = self._max_latent_query_len, self._settings
        if shard.ranks == 1:
            return LatentPlanner(layers, longest, settings)
        page_tokens = self.kv_cache_spec.block_size * shard.ranks
        pages = -(-self.vllm_config.model_config.max_model_len // page_tokens)
        return ShardedLatentPlanner(layers, longest, settings, shard, self._scales.tensor, pages)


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
