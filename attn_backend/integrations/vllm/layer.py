"""An ordinary attention layer: its description, its cache write and its launch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadata, AttentionType

from attn_backend.checks import ALIGNMENT
from attn_backend.integrations.vllm.base_layer import BaseLayer
from attn_backend.integrations.vllm.reservation import stand_in_plans
from attn_backend.integrations.vllm.settings import OVERLAP_ROPE, switch
from attn_backend.integrations.vllm.support import gains_from_fp8, refusal, serving_family
from attn_backend.kernels.selection import cuda_target
from attn_backend.plan import Plan
from attn_backend.serving.cache import PagedCache
from attn_backend.serving.image_spans import ImageStep
from attn_backend.serving.plans import Launches, PlanSet
from attn_backend.spec import FP8S, Batch, CacheWrite, Problem, Scoring

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention

ATTENTION_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER)


@dataclass
class Step(AttentionMetadata):
    """What a builder hands its layers."""

    launches: Launches
    """By layer name."""
    plans: PlanSet | None = None
    batch: Batch | None = None
    """What `plans` were updated with."""
    slot_mapping: torch.Tensor | None = None
    """vLLM's cross attention puts its encoder's slots here."""
    mm_prefix_range: ImageStep | None = None
    """The step's images. Gemma 4 clears the field of this name for layers that stay causal."""
    deferred_writes: dict[str, CacheWrite] = field(default_factory=dict)
    """By layer name, between a layer's cache update and the attention that does it instead."""


class Layer(BaseLayer, AttentionImpl[Step]):
    takes_fp8_queries = True
    """Whether the layer can run on an FP8 q at all."""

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
        cached = attn_type != AttentionType.ENCODER_ONLY
        kv_heads = num_kv_heads or num_heads
        super().__init__(num_heads, head_size, scale, kv_heads, kv_cache_dtype, cached=cached)
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # Held by reference: weights are loaded, and reloaded, into this parameter later.
        self.sinks = sinks
        self.alibi_slopes = alibi_slopes
        self._stand_ins: list[Plan] | None = None

        if self._kv_format and head_size % 8:
            raise refusal(f"kv_cache_dtype={kv_cache_dtype} at a head that is no multiple of 8")
        self._problem = Problem(
            q_heads=num_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            value_size=head_size,
            q_dtype=self._model_dtype,
            kv_dtype=self._cache_dtype,
            out_dtype=self._model_dtype,
            page_size=self._config.cache_config.block_size if cached else None,
            window=(-1 if sliding_window is None else sliding_window - 1, 0),
            softcap=logits_soft_cap or 0.0,
            alibi=alibi_slopes is not None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            aligned=self._is_aligned(head_size),
            kv_format=self._kv_format,
        )
        if self._cache_dtype in FP8S:
            all_fp8 = replace(self._problem, q_dtype=self._cache_dtype)
            if self.takes_fp8_queries and gains_from_fp8(all_fp8, self._device):
                self._problem = all_fp8
                self.supports_quant_query_input = True  # vLLM then quantises q.
            _add_to_compile_key(self._config, self._problem)
        self._check_served(self._problem)
        self.overlaps_rope = _overlaps_rope(self._config, self._problem, self._device)

    def problem(self, layer: Attention, page_size: int) -> Problem:
        """V's head size, too, is known only after construction."""
        problem = self._problem
        return replace(
            problem,
            page_size=page_size if self.cached else None,
            value_size=layer.head_size_v,
            aligned=problem.aligned and self._is_aligned(layer.head_size_v),
        )

    def scoring(self, layer: Attention, request_scales: torch.Tensor | None) -> Scoring:
        slopes = None
        if self.alibi_slopes is not None:
            slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=self._device)
        k_descale, v_descale = self._cache_descales(layer)
        return Scoring(
            softmax_scale=self.scale,
            request_scales=request_scales,
            sinks=self.sinks,
            alibi_slopes=slopes,
            q_descale=None if self._problem.q_dtype == self._model_dtype else layer._q_scale,
            k_descale=k_descale,
            v_descale=v_descale,
        )

    def warm_up(self, layer: Attention, page_size: int) -> None:
        self._stand_ins = []  # Frees their memory for the real plans.
        if self.cached:
            row = self.problem(layer, page_size).token_bytes // self._cache_dtype.itemsize
            page = self._empty_page(self.num_kv_heads, page_size, row)
            self._view(layer, page).compile_write(self._model_dtype)

    def do_kv_cache_update(
        self,
        layer: Attention,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        cache = self._cache(layer, kv_cache)
        if step := _step_that_writes(layer, slot_mapping):
            step.deferred_writes[layer.layer_name] = cache.describe_write(key, value, slot_mapping)
        else:
            cache.write(key, value, slot_mapping)

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        """vLLM fuses every layer if one says yes. Images are scattered in the model's dtype."""
        if quant_key != kFp8StaticTensorSym or self._config.model_config.is_mm_prefix_lm:
            return False
        fused = replace(self._problem, out_dtype=current_platform.fp8_dtype())
        return serving_family(fused, self._device) is serving_family(self._problem, self._device)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`do_kv_cache_update` has seen `key` and `value`. An encoder has no cache."""
        if output_block_scale is not None:
            raise refusal("NVFP4 quantisation fused into attention")
        if attn_metadata is None:
            self._profile(layer, query.dtype, output.dtype, output_scale)
            return output.zero_()
        if output_scale is not None:
            plan, scoring = attn_metadata.launches[layer.layer_name]
            launch = plan, replace(scoring, out_descale=output_scale)
            attn_metadata = replace(attn_metadata, launches={layer.layer_name: launch})
        self._attend(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

    def _attend(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: Any,
        output: torch.Tensor,
    ) -> None:
        plan, scoring = step.launches[layer.layer_name]
        if self.cached:
            cache = self._cache(layer, kv_cache)
            key, value = cache.keys, cache.values
        if write := step.deferred_writes.pop(layer.layer_name, None):
            plan.write_and_run(write, query, scoring, out=output)
        else:
            plan.run(query, key, value, scoring, out=output)
        if step.mm_prefix_range is not None:
            step.mm_prefix_range.run(layer.layer_name, query, key, value, output)

    def _profile(
        self,
        layer: Attention,
        q_dtype: torch.dtype,
        out_dtype: torch.dtype,
        out_descale: torch.Tensor | None,
    ) -> None:
        """vLLM's trial pass, which measures memory before there is a cache or a plan."""
        if self.takes_fp8_queries and q_dtype in FP8S and q_dtype == self._cache_dtype:
            # A few models quantise q in their own RoPE kernel, whatever the backend asks for.
            self._problem = replace(self._problem, q_dtype=q_dtype)
        if out_descale is not None:  # Only now is it known that `fuse_attn_quant` found a match.
            self._problem = replace(self._problem, out_dtype=out_dtype)
        if (q_dtype, out_dtype) != (self._problem.q_dtype, self._problem.out_dtype):
            raise refusal(
                f"{q_dtype} queries and {out_dtype} output "
                f"with kv_cache_dtype={self.kv_cache_dtype}"
            )
        if self._stand_ins is None:
            self._stand_ins = stand_in_plans(layer, self._config, self._device)

    def _is_aligned(self, size: int) -> bool:
        if self._kv_format:  # ROCm never selects `CompactBackend`, and its kernels need no runs.
            return not current_platform.is_rocm()
        return size * self._cache_dtype.itemsize % ALIGNMENT == 0

    def _cache_descales(self, layer: Attention) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        if not self._has_descales:
            return None, None
        writer = layer  # A shared cache is in the scales of the layer that fills it.
        while writer.kv_sharing_target_layer_name is not None:
            layers = self._config.compilation_config.static_forward_context
            writer = layers[writer.kv_sharing_target_layer_name]
        return writer._k_scale, writer._v_scale

    def _cache(self, layer: Attention, kv_cache: torch.Tensor) -> PagedCache:
        cache = self._kv_view_cache
        if cache is None or cache.source is not kv_cache:
            cache = self._kv_view_cache = self._view(layer, kv_cache)
        return cache

    def _view(self, layer: Attention, kv_cache: torch.Tensor) -> PagedCache:
        """`kv_cache` is [pages, kv_heads, page_size, a key's row and a value's]."""
        problem = self.problem(layer, page_size=kv_cache.shape[2])
        by_token = kv_cache.view(problem.kv_dtype).transpose(1, 2)
        key_width = problem.key_format.width(problem.head_size)
        keys, values = by_token.split([key_width, by_token.shape[-1] - key_width], dim=-1)
        k_descale, v_descale = self._cache_descales(layer)
        family = serving_family(problem, self._device)
        return PagedCache(
            kv_cache, keys, values, (keys, values), k_descale, v_descale, family, self._kv_format
        )


def _step_that_writes(layer: Attention, slots: torch.Tensor) -> Step | None:
    """The step under way, if `layer`'s attention can store the tokens that go to `slots`.

    A piecewise graph may hold the cache update without the attention, and would replay no write.
    """
    if not is_forward_context_available():
        return None
    if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
        return None
    step = get_attention_context(layer.layer_name)[0]
    if not isinstance(step, Step) or not step.launches[layer.layer_name][0].writes:
        return None
    own = step.slot_mapping is not None and step.slot_mapping.data_ptr() == slots.data_ptr()
    return step if own else None


def _overlaps_rope(config: VllmConfig, problem: Problem, device: torch.device) -> bool:
    """Whether our RoPE kernel should run ahead of the layer, in a model that `rope.py` knows."""
    extras, wanted = config.additional_config, switch(config, OVERLAP_ROPE, True)
    if not (wanted and _has_graphs(config) and isinstance(extras, dict)):
        return False
    target = cuda_target(device)
    if target is None or not target.starts_early or problem.q_dtype.itemsize != 2:
        return False
    # A compiled graph holds the RoPE, and `additional_config` is part of that graph's cache key.
    extras["attn_backend_rope"] = True
    return True


def _has_graphs(config: VllmConfig) -> bool:
    """Without them the host sets the pace, and vLLM's own RoPE takes less of its time."""
    return bool(config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE)


def _add_to_compile_key(config: VllmConfig, problem: Problem) -> None:
    """Keep vLLM from loading a cached `torch.compile` graph that gives q another dtype.

    The graph holds q's quantisation, which depends on the kernel family. vLLM's cache key knows
    nothing of families, but it covers `additional_config`.
    """
    if isinstance(config.additional_config, dict):
        known = config.additional_config.get("attn_backend_queries", ())
        entry = f"{problem.q_heads}x{problem.head_size} {problem.q_dtype}"
        config.additional_config["attn_backend_queries"] = sorted({*known, entry})
