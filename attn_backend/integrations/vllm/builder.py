"""The metadata builder of ordinary layers."""

from __future__ import annotations

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.base_builder import BaseBuilder, paged_batch
from attn_backend.integrations.vllm.layer import Step
from attn_backend.integrations.vllm.support import PER_REQUEST_CAUSAL, log_family, refusal
from attn_backend.serving.image_spans import ImagePlanner
from attn_backend.serving.plans import LayerSpec, StepPlanner, self_attention_batch
from attn_backend.spec import UNBOUNDED


class Builder(BaseBuilder[Step]):
    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        """Only steps with images have a second launch, so their prefills get no full graph."""
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        if vllm_config.model_config.is_mm_prefix_lm:
            return super().get_varlen_cudagraph_max_query_len(vllm_config, kv_cache_spec)
        return None

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A drafter advances its lengths in place, so planning again can be part of its graph."""
        assert metadata.plans is not None and metadata.batch is not None
        metadata.plans.update(metadata.batch)

    def _build_plans(self, layers: list[Attention]) -> None:
        # vLLM gives each kind of layer a builder class of its own, so the first stands for all.
        first = layers[0]
        self._cached = first.impl.cached
        # The rows of a chunked layer are cut on the host, so no graph can advance them.
        self.supports_draft_decode_metadata_update = not self._chunk_size
        self._layers = {layer.layer_name: self._spec(layer) for layer in layers}
        for spec in self._layers.values():
            log_family(spec.problem, self.device)

        self._planners: dict[bool, StepPlanner] = {}  # by whether the mask is causal
        decoder = first.attn_type == AttentionType.DECODER
        causal = decoder and not isinstance(first, PrefillPrefixLMAttention)
        self._add_planner(causal)
        if causal and self.vllm_config.attention_config.use_non_causal:
            self._add_planner(causal=False)
        # A drafter also writes tokens that are not its queries'.
        if causal and not any(layer.is_draft_layer for layer in layers):
            self._planners[causal].take_over_writes()
        self._images = self._image_planner(layers) if causal else None

    def _plan_step(self, common: CommonAttentionMetadata) -> Step:
        if self._cached:
            causal, batch = common.causal, paged_batch(common)
        else:
            causal, batch = False, self_attention_batch(common.num_reqs, common.query_start_loc)
        planner = self._planners.get(causal) or self._add_planner(causal)
        plans = planner.update(batch, common.max_query_len)
        images = None
        if self._images is not None and causal and _has_images(common):
            images = self._images.update(
                common.mm_req_doc_ranges,
                common.query_start_loc_cpu.tolist(),
                common.seq_lens_cpu_upper_bound.tolist(),
                common.block_table_tensor,
            )
        return Step(plans.launches, plans, batch, common.slot_mapping, images)

    def _add_planner(self, causal: object) -> StepPlanner:
        """Some drafters reveal their mask only with their first batch, during warm-up."""
        if not isinstance(causal, bool):
            raise refusal(PER_REQUEST_CAUSAL)
        layers = {name: spec if causal else _symmetric(spec) for name, spec in self._layers.items()}
        settings = self._settings
        offered = settings.step_limits if self._cached else [settings.mixed_limits]
        limits = [replace(each, requests=self._max_requests) for each in offered]
        self._planners[causal] = StepPlanner(layers, limits, settings)
        return self._planners[causal]

    def _image_planner(self, layers: list[Attention]) -> ImagePlanner | None:
        seeing = [layer for layer in layers if layer.use_mm_prefix and not layer.is_draft_layer]
        if not seeing:
            return None
        # vLLM leaves an image causal if it is longer than this.
        longest = self.vllm_config.model_config.get_sliding_window() or UNBOUNDED
        for layer in seeing:
            window = layer.sliding_window or UNBOUNDED
            if window < longest and not layer.mm_prefix_clamp_sliding_window:
                raise refusal(f"images that reach beyond the window of {layer.layer_name}")
        specs = {layer.layer_name: self._layers[layer.layer_name] for layer in seeing}
        return ImagePlanner(specs, self._scales.tensor, self._settings)


def _symmetric(spec: LayerSpec) -> LayerSpec:
    """In vLLM, a non-causal layer's window reaches as far ahead as it does back."""
    left, _ = spec.problem.window
    return spec.with_window(left, left)


def _has_images(common: CommonAttentionMetadata) -> bool:
    return common.max_query_len > 1 and any((common.mm_req_doc_ranges or {}).values())
