"""Plan each step once, for all the layers that share a block table."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.image_spans import ImageSpans
from attn_backend.integrations.vllm.layer import Layer, Step
from attn_backend.integrations.vllm.limits import Route, build_route, covers, plan_limits
from attn_backend.integrations.vllm.request_scales import RequestScales
from attn_backend.integrations.vllm.support import PER_REQUEST_CAUSAL, refusal, serving_family
from attn_backend.kernels.cards import describe
from attn_backend.spec import UNBOUNDED, Batch, Limits, Problem, Scoring

logger = init_logger("vllm.attn_backend")  # vLLM prints only the loggers beneath its own.


class Builder(AttentionMetadataBuilder[Step]):
    """Compiles and allocates at start-up; after that a step is one launch for each plan."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = list(get_layers_from_vllm_config(vllm_config, Attention, layer_names).values())
        # vLLM gives each kind of layer a builder class of its own, so one layer speaks for all.
        first = layers[0]
        self._cached = first.impl.cached
        chunk = getattr(first, "attention_chunk_size", None)
        self._limits = _limits(vllm_config, self._cached, chunk)
        # The rows of a chunked layer are cut on the host, so no graph can advance them.
        self.supports_draft_decode_metadata_update = chunk is None

        self._scales = RequestScales(self._limits[0].requests, device, cut_requests=bool(chunk))
        self._layers = {layer.layer_name: self._admit(layer) for layer in layers}
        self._routes: dict[bool, list[Route]] = {}
        causal = first.attn_type == AttentionType.DECODER
        self._add_routes(causal and not isinstance(first, PrefillPrefixLMAttention))
        if vllm_config.attention_config.use_non_causal and False not in self._routes:
            self._add_routes(causal=False)
        self._images = self._image_spans(layers) if True in self._routes else None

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
        """Images aside, a graph replays any decodes that its plan covers."""
        if vllm_config.model_config.is_mm_prefix_lm:
            return int(max_decode_query_len(vllm_config))
        return None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        """vLLM always passes a `common_prefix_len` of 0, and there is no slower way to build."""
        common = common_attn_metadata
        if self._cached:
            causal = common.causal
            batch = paged_batch(common, common.num_reqs)
        else:
            causal, edges = False, common.query_start_loc
            batch = Batch(requests=common.num_reqs, cu_seqlens_q=edges, cu_seqlens_k=edges)
        for route in self._routes.get(causal) or self._add_routes(causal):
            if covers(route.limits, common.max_query_len):
                break
        self._scales.refresh(common)
        for plan in route.plans:
            plan.update(batch)
        images = self._images.update(common) if self._images is not None and causal else None
        return Step(route.launches, route.plans, batch, common.slot_mapping, images)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A drafter advances its lengths in place, so planning again can be part of its graph."""
        for plan in metadata.plans:
            plan.update(cast(Batch, metadata.batch))

    def _admit(self, layer: Attention) -> tuple[Problem, Scoring]:
        impl = cast(Layer, layer.impl)
        page_size = self.kv_cache_spec.block_size
        problem = impl.problem(layer, page_size)
        start_layer(layer, problem, page_size, self.device)
        return problem, impl.scoring(layer, self._scales.for_layer(layer))

    def _add_routes(self, causal: object) -> list[Route]:
        """Some drafters tell of their mask only with their first batch, during warm-up."""
        if not isinstance(causal, bool):
            raise refusal(PER_REQUEST_CAUSAL)
        layers = {
            name: (problem if causal else _both_ways(problem), scoring)
            for name, (problem, scoring) in self._layers.items()
        }
        self._routes[causal] = [
            build_route(layers, limits, self.vllm_config, self.device) for limits in self._limits
        ]
        return self._routes[causal]

    def _image_spans(self, layers: list[Attention]) -> ImageSpans | None:
        seeing = [layer for layer in layers if layer.use_mm_prefix and not layer.is_draft_layer]
        if not seeing:
            return None
        # vLLM leaves an image causal if it is longer than this.
        longest = self.vllm_config.model_config.get_sliding_window() or UNBOUNDED
        for layer in seeing:
            window = layer.sliding_window or UNBOUNDED
            if window < longest and not layer.mm_prefix_clamp_sliding_window:
                raise refusal(f"images that reach beyond the window of {layer.layer_name}")
        chosen = {layer.layer_name: self._layers[layer.layer_name] for layer in seeing}
        return ImageSpans(chosen, self._scales.tensor, self.vllm_config, self.device)


def start_layer(layer: Attention, problem: Problem, page_size: int, device: torch.device) -> None:
    """Name the family of `problem` in the log, and ready `layer` for the plans that follow."""
    logger.info_once(
        "attn_backend serves this model with its %s kernels on %s.",
        serving_family(problem, device).name,
        describe(device).name,
    )
    layer.impl.release_stand_ins()
    layer.impl.warm_up(layer, page_size)


def paged_batch(common: CommonAttentionMetadata, requests: int) -> Batch:
    """A step's first `requests`, over the cache."""
    return Batch(
        requests=requests,
        cu_seqlens_q=common.query_start_loc,
        seqused_k=common.seq_lens,
        block_table=common.block_table_tensor,
    )


def _both_ways(problem: Problem) -> Problem:
    left, _ = problem.window
    return replace(problem, window=(left, left))


def _limits(config: VllmConfig, cached: bool, chunk: int | None) -> list[Limits]:
    offered = plan_limits(config)
    if not cached:
        return offered[-1:]  # An encoder never decodes.
    if chunk is None:
        return offered
    # vLLM makes a request of each chunk that a request's queries touch.
    return [replace(each, requests=2 * each.requests + each.tokens // chunk) for each in offered]
