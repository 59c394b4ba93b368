"""An ordinary layer whose cache is sharded over the ranks that share its KV head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from attn_backend.integrations.vllm.layer import Layer
from attn_backend.integrations.vllm.support import refusal
from attn_backend.kernels.merge_states import compile_merge, merge_into
from attn_backend.keywords import new_lse
from attn_backend.serving.plans import Launches
from attn_backend.spec import Batch

SHARDED = "with --decode-context-parallel-size"
_COMBINES = {"ag_rs": cp_lse_ag_out_rs, "a2a": dcp_a2a_lse_reduce}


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
    takes_fp8_queries = False  # q also meets the new tokens' keys, which are not quantised.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None:
            raise refusal(f"ALiBi {SHARDED}, since a shard's keys lose their positions")
        if self.kv_sharing_target_layer_name is not None:
            raise refusal(f"layers that share KV {SHARDED}, since they have no new keys")
        if self.num_kv_heads > 1:
            raise refusal(f"several KV heads on a rank {SHARDED}")
        self._combine = _COMBINES[self._config.parallel_config.dcp_comm_backend]

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        """The output is a merge of the ranks' results, so vLLM quantises it afterwards."""
        return False

    def warm_up(self, layer: Any, page_size: int) -> None:
        super().warm_up(layer, page_size)
        compile_merge(layer.head_size_v, self._model_dtype, self._device)

    def _attend(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: ShardedStep,
        output: torch.Tensor,
    ) -> None:
        plan, scoring = step.new_tokens[layer.layer_name]
        lse = new_lse(query)
        plan.run(query, key, value, scoring, out=output, lse=lse)
        if step.context is None:
            return

        group, cache = get_dcp_group(), self._cache(layer, kv_cache)
        queries = group.all_gather(query.contiguous(), dim=1)
        part, part_lse = output.new_empty(*queries.shape[:2], output.shape[2]), new_lse(queries)
        plan, scoring = step.context[layer.layer_name]
        plan.run(queries, cache.keys, cache.values, scoring, out=part, lse=part_lse)
        part, part_lse = self._combine(part, part_lse.T.contiguous(), group, return_lse=True)
        merge_into(output, lse, part, part_lse.T)
