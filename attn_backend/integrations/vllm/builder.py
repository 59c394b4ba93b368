"""Plan each step once, for all the layers that share a block table."""

from __future__ import annotations

from typing import NamedTuple, cast

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from attn_backend.integrations.vllm.layer import Layer, Step
from attn_backend.integrations.vllm.limits import build_plan, covers, plan_limits
from attn_backend.integrations.vllm.support import refusal, serving_family
from attn_backend.kernels.cards import describe
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Limits, Problem, Scoring

logger = init_logger("vllm.attn_backend")  # vLLM prints only the loggers beneath its own.


class _Route(NamedTuple):
    """How steps within `limits` are served: a plan for each distinct problem among the layers."""

    limits: Limits
    plans: list[Plan]
    launches: dict[str, tuple[Plan, Scoring]]


class Builder(AttentionMetadataBuilder[Step]):
    """Compiles and allocates at start-up; after that a step is one launch for each plan."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.request_scales = torch.ones(
            vllm_config.scheduler_config.max_num_seqs, dtype=torch.float32, device=device
        )
        self._problems: dict[str, Problem] = {}
        self._scorings: dict[str, Scoring] = {}
        for layer in get_layers_from_vllm_config(vllm_config, Attention, layer_names).values():
            self._admit(layer)
        self._routes = [self._route(limits) for limits in plan_limits(vllm_config)]

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        """vLLM always passes a `common_prefix_len` of 0, and there is no slower way to build."""
        common = common_attn_metadata
        if common.causal is not True:
            raise refusal("non-causal attention")
        route = next(route for route in self._routes if covers(route.limits, common.max_query_len))
        batch = Batch(
            requests=common.num_reqs,
            cu_seqlens_q=common.query_start_loc,
            seqused_k=common.seq_lens,
            block_table=common.block_table_tensor,
        )
        for plan in route.plans:
            plan.update(batch)
        return Step(route.launches)

    def _admit(self, layer: Attention) -> None:
        if isinstance(layer, ChunkedLocalAttention):
            raise refusal("chunked local attention")
        impl = cast(Layer, layer.impl)
        page_size = self.kv_cache_spec.block_size
        problem = impl.problem(layer, page_size)
        logger.info_once(
            "attn_backend serves this model with its %s kernels on %s.",
            serving_family(problem, self.device).name,
            describe(self.device).name,
        )
        impl.release_stand_ins()
        impl.warm_up(layer, page_size)
        self._problems[layer.layer_name] = problem
        self._scorings[layer.layer_name] = impl.scoring(layer, self.request_scales)

    def _route(self, limits: Limits) -> _Route:
        distinct = dict.fromkeys(self._problems.values())
        plans = {
            problem: build_plan(problem, limits, self.vllm_config, self.device)
            for problem in distinct
        }
        launches = {
            name: (plans[problem], self._scorings[name]) for name, problem in self._problems.items()
        }
        return _Route(limits, list(plans.values()), launches)
