"""The platform that `ATTN_BACKEND_CPU=1` selects on vLLM 0.19.1."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

from attn_backend.integrations.vllm import register
from attn_backend.integrations.vllm.cpu import platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _compute_slots(
    query_starts: torch.Tensor,  # [requests + 1]
    positions: torch.Tensor,  # [tokens]
    block_table: torch.Tensor,  # [requests or more, pages]
    slots: torch.Tensor,  # [tokens or more]
    page_size: int,
) -> None:
    pages = block_table[torch.repeat_interleave(query_starts.diff()), positions // page_size]
    slots[: len(positions)] = pages * page_size + positions % page_size


@cache
def _define_native_ops() -> None:
    name = "_C::compute_slot_mapping_kernel_impl"
    torch.library.custom_op(name, _compute_slots, mutates_args=["slots"])


class Platform(platform.Platform):
    simple_compile_backend = "eager"  # Inductor would take a minute over the sampler's helpers.

    @classmethod
    def import_kernels(cls) -> None:
        _define_native_ops()

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        cache = vllm_config.cache_config
        # The CPU's own attention has no FP8 cache, so vLLM would refuse one or drop it.
        cache_dtype, cache.cache_dtype = cache.cache_dtype, "auto"
        with platform.keeping_start_method():
            CpuPlatform.check_and_update_config(vllm_config)
        cache.cache_dtype = cache_dtype
        # vLLM would take half of the RAM.
        cache.cpu_kvcache_space_bytes = cache.kv_cache_memory_bytes or platform.DEFAULT_CACHE_BYTES
        attention = vllm_config.attention_config
        attention.backend = attention.backend or register()
        vllm_config.compilation_config.custom_ops = ["none"]
