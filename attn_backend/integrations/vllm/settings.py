"""vLLM's configuration, in the terms that plans depend on."""

from __future__ import annotations

from functools import cache

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import max_decode_query_len

from attn_backend.integrations.vllm.support import logger
from attn_backend.serving.savings import SavingsMeter
from attn_backend.serving.settings import EngineSettings

# The keys of `--additional-config` that `switch` reads.
FP8_QUERIES = "fp8_mla_queries"
OVERLAP_ROPE = "overlap_rope"
SHARE_PREFIXES = "share_prefixes"


def engine_settings(config: VllmConfig, device: torch.device) -> EngineSettings:
    scheduler, graphs = config.scheduler_config, config.compilation_config
    speculation, microbatches = config.speculative_config, config.parallel_config.use_ubatching
    adaptive = speculation is not None and speculation.enable_adaptive_verification
    longest_decode = max_decode_query_len(config)
    return EngineSettings(
        device=device,
        max_requests=scheduler.max_num_seqs,
        max_tokens=max(
            scheduler.max_num_batched_tokens,
            graphs.max_cudagraph_capture_size or 0,
            scheduler.max_num_seqs * longest_decode,  # A drafter is not held to the token budget.
        ),
        max_decode_query_len=longest_decode,
        mixed_graphs=graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL,
        varlen_decode_graphs=adaptive or microbatches,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
        # An engine's layers run one after another, and its drafter has the same compilation config.
        scratch_owner=None if microbatches else id(graphs),
        # Only the prefix cache gives two requests the same page.
        share_prefixes=switch(config, SHARE_PREFIXES, True)
        and config.cache_config.enable_prefix_caching,
        savings=None if device.type == "meta" else _savings_meter(device),
    )


def switch(config: VllmConfig, name: str, default: bool) -> bool:
    """A boolean key of `--additional-config`."""
    extras = config.additional_config
    value = extras.get(name, default) if isinstance(extras, dict) else default
    if not isinstance(value, bool):
        raise ValueError(f"{name} in --additional-config is {value!r}; use true or false.")
    return value


@cache
def _savings_meter(device: torch.device) -> SavingsMeter:
    return SavingsMeter(device, logger.info)
