"""This rank's place in vLLM's decode context-parallel group."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group

from attn_backend.serving.context_parallel import Shard


def shard_of(impl: Any, config: VllmConfig) -> Shard:
    """Ask once the cache is laid out, since vLLM may change the interleave until then."""
    if impl.dcp_world_size == 1:
        return Shard()
    _check_drafter(config)
    return Shard(
        ranks=impl.dcp_world_size,
        rank=impl.dcp_rank,
        interleave=config.parallel_config.cp_kv_cache_interleave_size,
        all_gather=partial(get_dcp_group().all_gather, dim=1),
    )


def _check_drafter(config: VllmConfig) -> None:
    """vLLM builds a separate draft model for a whole cache, yet by default hands it a shard."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_decode_context_parallel_size == 1:
        return
    for layer in config.compilation_config.static_forward_context.values():
        impl = getattr(layer, "impl", None)
        if getattr(impl, "dcp_world_size", None) == 1 and layer.is_draft_layer:
            raise ValueError(
                "attn_backend cannot serve this draft model with --decode-context-parallel-size, "
                "since it would take its shard for the whole cache; add "
                '"draft_decode_context_parallel_size": 1 to --speculative-config.'
            )
