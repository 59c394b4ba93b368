"""An ordinary layer whose cache is spread over the ranks that share its KV head.

Each rank attends its own heads to the step's new tokens, and all the group's heads to its shard
of the earlier ones. The ranks combine the latter, and each merges the two. Sinks go with the new
tokens, which a head sees on one rank only, and so count once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from attn_backend.integrations.vllm.layer import Layer
from attn_backend.integrations.vllm.support import refusal
from attn_backend.kernels.merge_states import compile_merge, merge_into
from attn_backend.keywords import new_lse
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Problem, Scoring

SHARDED = "with --decode-context-parallel-size"
_COMBINES = {"ag_rs": cp_lse_ag_out_rs, "a2a": dcp_a2a_lse_reduce}

Launches = Mapping[str, tuple[Plan, Scoring]]


class Part(NamedTuple):
    problem: Problem
    scoring: Scoring


@dataclass
class ShardedStep(AttentionMetadata):
    new_tokens: Launches
    context: Launches | None
    """None if no request has any, on any rank."""
    batch: Batch
    """With the requests' whole lengths."""
    longest_query: int


class ShardedLayer(Layer):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None:
            raise refusal(f"ALiBi {SHARDED}, since a shard's keys lose their positions")
        if self.kv_sharing_target_layer_name is not None:
            raise refusal(f"layers that share KV {SHARDED}, since they have no new keys")
        if self.num_kv_heads > 1:
            raise refusal(f"several KV heads on a rank {SHARDED}")
        # The new tokens' keys are not quantised, so neither is q.
        self.supports_quant_query_input = False
        self._problem = replace(self._problem, q_dtype=self._problem.out_dtype)
        self._combine = _COMBINES[self._config.parallel_config.dcp_comm_backend]

    def parts(
        self, layer: Any, page_size: int, request_scales: torch.Tensor | None
    ) -> tuple[Part, Part]:
        """The new tokens' and the context's."""
        problem = self.problem(layer, page_size)
        if problem.value_size.bit_count() != 1:
            raise refusal(f"heads of {problem.value_size} {SHARDED}; vLLM combines powers of two")
        scoring = replace(self.scoring(layer, request_scales), q_descale=None)
        new_tokens = Part(
            replace(problem, kv_dtype=problem.q_dtype, page_size=None),
            replace(scoring, k_descale=None, v_descale=None),
        )
        context = Part(
            replace(problem, q_heads=problem.q_heads * self.dcp_world_size, window=(-1, -1)),
            replace(scoring, sinks=None),
        )
        return new_tokens, context

    def warm_up(self, layer: Any, page_size: int) -> None:
        super().warm_up(layer, page_size)
        compile_merge(layer.head_size_v, self._problem.out_dtype, self._device)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: ShardedStep | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None or output_scale is not None or output_block_scale is not None:
            # The base class serves the memory profile, and refuses the scales.
            arguments = (query, key, value, kv_cache, None, output)
            return super().forward(layer, *arguments, output_scale, output_block_scale)
        plan, scoring = attn_metadata.new_tokens[layer.layer_name]
        lse = new_lse(query)
        plan.run(query, key, value, scoring, out=output, lse=lse)
        if attn_metadata.context is None:
            return output

        group, cache = get_dcp_group(), self._cache(layer, kv_cache)
        queries = group.all_gather(query.contiguous(), dim=1)
        part, part_lse = output.new_empty(*queries.shape[:2], output.shape[2]), new_lse(queries)
        plan, scoring = attn_metadata.context[layer.layer_name]
        plan.run(queries, cache.keys, cache.values, scoring, out=part, lse=part_lse)
        part, part_lse = self._combine(part, part_lse.T.contiguous(), group, return_lse=True)
        merge_into(output, lse, part, part_lse.T)
        return output
