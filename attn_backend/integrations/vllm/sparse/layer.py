"""One sparse MLA layer. Every token, in a prompt too, attends to the latent rows that it picked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionMetadata, MLAAttentionImpl

from attn_backend.integrations.vllm.base_layer import BaseLayer
from attn_backend.integrations.vllm.settings import FP8_QUERIES, switch
from attn_backend.integrations.vllm.support import refusal, serving_family
from attn_backend.kernels.indexer import COLUMNS, MOST_HEADS, Tokens
from attn_backend.kernels.selection import indexer_for
from attn_backend.kv import DS_MLA
from attn_backend.serving.plans import Launches
from attn_backend.spec import Batch, Problem, Scoring

MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")


@dataclass
class SparseStep(AttentionMetadata):
    launches: Launches
    batch: Batch
    tokens: Tokens
    slots: torch.Tensor
    """[tokens, k], which the plans read. Each layer fills it anew."""
    num_actual_tokens: int

    # The model asks for these. There is no expanded form, and no rank takes another's queries.
    prefill: ClassVar[None] = None
    shardq: ClassVar[None] = None


class SparseLayer(BaseLayer, MLAAttentionImpl[SparseStep]):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        topk_indices_buffer: torch.Tensor,
        **options: Any,
    ) -> None:
        """The other `options` describe the expanded form, or are for vLLM's own indexer."""
        super().__init__(num_heads, head_size, scale, num_kv_heads, kv_cache_dtype)
        heads = _served_indexer_heads(self._config)
        if asked := [name for name in _UNSERVED if options.get(name) is not None]:
            raise refusal(f"sparse MLA layers with {', '.join(asked)}")
        if switch(self._config, FP8_QUERIES, False):
            raise ValueError(
                f"{FP8_QUERIES} is for dense MLA, and this model's is sparse; drop it."
            )
        self._positions = topk_indices_buffer
        self._problem = Problem(
            q_heads=num_heads,
            kv_heads=num_kv_heads,
            head_size=head_size,
            value_size=kv_lora_rank,
            q_dtype=self._model_dtype,
            kv_dtype=self._cache_dtype,
            out_dtype=self._model_dtype,
            page_size=self._config.cache_config.block_size,
            latent=True,
            kv_format=self._kv_format,
            indexed=True,
        )
        self.family = serving_family(self._problem, self._device)
        self.indexer = indexer_for(self.family.name, self._device, heads)

    def problem(self, layer: Any, page_size: int) -> Problem:
        return replace(self._problem, page_size=page_size)

    def scoring(self, layer: Any, request_scales: torch.Tensor | None) -> Scoring:
        descale = layer._k_scale if self._has_descales else None
        return Scoring(
            softmax_scale=self.scale,
            request_scales=request_scales,
            k_descale=descale,
            v_descale=descale,
        )

    def warm_up(self, layer: Any, page_size: int) -> None:
        """The model itself writes the cache."""

    def new_slots(self) -> torch.Tensor:
        return torch.full_like(self._positions, -1)

    def record_logical_topk_ready(self) -> None:
        """The model says that the indexer has run. All that follows is on the same stream."""

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: SparseStep,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        """vLLM has folded K's projection into `q`, and applies V's."""
        if isinstance(q, tuple):
            q = torch.cat(q, dim=-1)
        step, size = attn_metadata, self._problem.value_size
        self.indexer.locate(self._positions[: len(q)], step.tokens, step.slots)
        keys = kv_c_and_k_pe_cache.view(self._cache_dtype)[:, :, None]
        values = keys if self._kv_format == DS_MLA else keys[..., :size]
        out = q.new_empty(*q.shape[:2], size)
        plan, scoring = step.launches[self]
        plan.run(q, keys, values, scoring, out=out)
        return out, None


_UNSERVED = (
    "alibi_slopes",
    "sliding_window",
    "logits_soft_cap",
    "sinks",
    "kv_sharing_target_layer_name",
)


def _served_indexer_heads(config: Any) -> int:
    """Other sparse models have indexers of their own, which need vLLM's backends."""
    speculation, parallel = config.speculative_config, config.parallel_config
    model = (speculation.target_model_config if speculation else config.model_config).hf_text_config
    if model.model_type not in MODEL_TYPES:
        raise refusal(
            f"the sparse MLA of {model.model_type}, only that of {' and '.join(MODEL_TYPES)}"
        )
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise refusal("sparse MLA with context parallelism")
    heads, size = int(model.index_n_heads), model.index_head_dim
    if heads % 8 or heads > MOST_HEADS or size != COLUMNS:
        raise refusal(f"an indexer with {heads} heads of {size}")
    return heads
