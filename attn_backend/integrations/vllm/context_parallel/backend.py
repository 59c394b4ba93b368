"""What vLLM asks of a backend before it builds a layer whose cache is sharded."""

from __future__ import annotations

from typing import Any

from vllm.v1.attention.backend import AttentionType

from attn_backend.integrations.vllm.backend import Backend
from attn_backend.integrations.vllm.context_parallel.builder import ShardedBuilder
from attn_backend.integrations.vllm.context_parallel.layer import SHARDED, ShardedLayer
from attn_backend.integrations.vllm.support import WAY_OUT

# By the argument of `validate_configuration` that asks for each.
_UNSERVED = {
    "has_sliding_window": "vLLM cannot shard a sliding window's cache",
    "use_mm_prefix": "bidirectional image prefixes are not served",
    "use_non_causal": "non-causal attention is not served",
    "use_batch_invariant": "a request's bits would depend on how its prompt was chunked",
}


class ShardedBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[ShardedLayer]:
        return ShardedLayer

    @staticmethod
    def get_builder_cls() -> type[ShardedBuilder]:
        return ShardedBuilder

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        causes = [cause for argument, cause in _UNSERVED.items() if kwargs.get(argument)]
        if kwargs["attn_type"] != AttentionType.DECODER:
            causes.append(f"{kwargs['attn_type']} attention is not served")
        others = super().validate_configuration(*args, **kwargs)
        return [f"{SHARDED}, {cause}" for cause in causes] + (others or [WAY_OUT] * bool(causes))
