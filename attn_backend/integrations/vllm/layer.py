"""One attention layer: its description, its cache write and its launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadata, AttentionType

from attn_backend.checks import ALIGNMENT
from attn_backend.integrations.vllm.reservation import stand_in_plans
from attn_backend.integrations.vllm.support import check_settings, refusal, serving_family
from attn_backend.kernels.family import Family
from attn_backend.plan import Plan
from attn_backend.spec import Batch, CacheWrite, Problem, Scoring

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention

    from attn_backend.integrations.vllm.image_spans import SpanStep

FP8_CACHES = ("fp8", "fp8_e4m3")
ATTENTION_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER)


@dataclass
class Step(AttentionMetadata):
    """What a builder hands its layers: by layer name, an updated plan and that layer's factors."""

    launches: Mapping[str, tuple[Plan, Scoring]]
    plans: Sequence[Plan] = ()
    batch: Batch | None = None
    """What `plans` were updated with."""
    slot_mapping: torch.Tensor | None = None
    """vLLM's cross attention puts its encoder's slots here."""
    mm_prefix_range: SpanStep | None = None
    """The step's images. Gemma 4 clears the field of this name for layers that stay causal."""


class _Cache(NamedTuple):
    source: torch.Tensor  # vLLM's [pages, kv_heads, page_size, head_size + value_size]
    keys: torch.Tensor  # [pages, page_size, kv_heads, head_size]
    values: torch.Tensor  # [pages, page_size, kv_heads, value_size]
    k_descale: torch.Tensor | None
    v_descale: torch.Tensor | None
    family: Family


class Layer(AttentionImpl[Step]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **unknown: object,
    ) -> None:
        """vLLM itself binds a sharing layer to its target's cache and skips its write."""
        if unknown:
            raise refusal(f"attention layers with {', '.join(unknown)}")
        if use_alibi_sqrt:
            raise refusal("square-root ALiBi")
        if attn_type not in ATTENTION_TYPES:
            raise refusal(f"{attn_type} attention")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # Held by reference: weights are loaded, and reloaded, into this parameter later.
        self.sinks = sinks
        self.alibi_slopes = alibi_slopes

        self._config = get_current_vllm_config()
        self._device = torch.empty(0, device=self._config.device_config.device).device
        check_settings(self._config)
        self.cached = attn_type != AttentionType.ENCODER_ONLY
        self._quantized = self.cached and kv_cache_dtype in FP8_CACHES
        # With an FP8 cache, vLLM then hands over an FP8 q, on which prefill is much faster.
        self.supports_quant_query_input = self._quantized
        model_dtype = torch.get_default_dtype()
        cache_dtype = current_platform.fp8_dtype() if self._quantized else model_dtype
        self._problem = Problem(
            q_heads=num_heads,
            kv_heads=self.num_kv_heads,
            head_size=head_size,
            value_size=head_size,
            q_dtype=cache_dtype,
            kv_dtype=cache_dtype,
            out_dtype=model_dtype,
            page_size=self._config.cache_config.block_size if self.cached else None,
            window=(-1 if sliding_window is None else sliding_window - 1, 0),
            softcap=logits_soft_cap or 0.0,
            alibi=alibi_slopes is not None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            aligned=head_size * cache_dtype.itemsize % ALIGNMENT == 0,
        )
        serving_family(self._problem, self._device)  # Refuse before any weight is loaded.

        # vLLM resets the attribute of this name when it frees a cache, as it does after profiling.
        self._kv_view_cache: _Cache | None = None
        self._stand_ins: list[Plan] | None = None

    def problem(self, layer: Attention, page_size: int) -> Problem:
        """vLLM settles the page size, and tells of V's head size, only after construction."""
        problem = self._problem
        value_bytes = layer.head_size_v * problem.kv_dtype.itemsize
        return replace(
            problem,
            page_size=page_size if self.cached else None,
            value_size=layer.head_size_v,
            aligned=problem.aligned and value_bytes % ALIGNMENT == 0,
        )

    def scoring(self, layer: Attention, request_scales: torch.Tensor | None) -> Scoring:
        slopes = None
        if self.alibi_slopes is not None:
            slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=self._device)
        q_descale, k_descale, v_descale = self._descales(layer)
        return Scoring(
            softmax_scale=self.scale,
            request_scales=request_scales,
            sinks=self.sinks,
            alibi_slopes=slopes,
            q_descale=q_descale,
            k_descale=k_descale,
            v_descale=v_descale,
        )

    def release_stand_ins(self) -> None:
        """Give up the memory that was held for the plans, which are about to be built."""
        self._stand_ins = []

    def warm_up(self, layer: Attention, page_size: int) -> None:
        """Compile the cache write, by storing no tokens in a cache of one page."""
        if not self.cached:
            return
        problem = self.problem(layer, page_size)
        sizes = [problem.head_size, problem.value_size]
        shape = (problem.kv_heads, sum(sizes))
        page = torch.empty(1, page_size, *shape, dtype=problem.kv_dtype, device=self._device)
        token = torch.empty(1, *shape, dtype=problem.out_dtype, device=self._device)
        key, value = token.split(sizes, dim=-1)
        no_slots = torch.empty(0, dtype=torch.int64, device=self._device)
        _store(self._view(layer, page.transpose(1, 2)), key, value, no_slots)

    def do_kv_cache_update(
        self,
        layer: Attention,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        _store(self._cache(layer, kv_cache), key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend over the cache, which already holds `key` and `value`. An encoder has none."""
        if output_scale is not None or output_block_scale is not None:
            raise refusal("output quantisation fused into attention")
        if query.dtype is not self._problem.q_dtype or output.dtype is not self._problem.out_dtype:
            raise refusal(
                f"{query.dtype} queries and {output.dtype} output "
                f"with kv_cache_dtype={self.kv_cache_dtype}"
            )
        if attn_metadata is None:  # vLLM is measuring memory; there is no cache yet.
            if self._stand_ins is None:
                self._stand_ins = stand_in_plans(layer, self._config, self._device)
            return output.zero_()
        plan, scoring = attn_metadata.launches[layer.layer_name]
        if self.cached:
            cache = self._cache(layer, kv_cache)
            key, value = cache.keys, cache.values
        plan.run(query, key, value, scoring, out=output)
        if attn_metadata.mm_prefix_range is not None:
            attn_metadata.mm_prefix_range.run(layer.layer_name, query, key, value, output)
        return output

    def _descales(self, layer: Attention) -> tuple[torch.Tensor | None, ...]:
        if not self._quantized:
            return None, None, None
        writer = layer  # A shared cache is in the scales of the layer that fills it.
        while writer.kv_sharing_target_layer_name is not None:
            layers = self._config.compilation_config.static_forward_context
            writer = layers[writer.kv_sharing_target_layer_name]
        return layer._q_scale, writer._k_scale, writer._v_scale

    def _cache(self, layer: Attention, kv_cache: torch.Tensor) -> _Cache:
        """Views cost microseconds each, so they are kept until vLLM binds another tensor."""
        cache = self._kv_view_cache
        if cache is None or cache.source is not kv_cache:
            cache = self._kv_view_cache = self._view(layer, kv_cache)
        return cache

    def _view(self, layer: Attention, kv_cache: torch.Tensor) -> _Cache:
        problem = self.problem(layer, page_size=kv_cache.shape[2])
        by_token = kv_cache.view(problem.kv_dtype).transpose(1, 2)
        keys, values = by_token.split([problem.head_size, problem.value_size], dim=-1)
        _, k_descale, v_descale = self._descales(layer)
        family = serving_family(problem, self._device)
        return _Cache(kv_cache, keys, values, k_descale, v_descale, family)


def _store(cache: _Cache, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> None:
    cache.family.write_cache(
        CacheWrite(key, value, cache.keys, cache.values, slots, cache.k_descale, cache.v_descale)
    )
