"""The platform that `ATTN_BACKEND_CPU=1` selects.

Scheduling, block tables and sampling are vLLM's production code. Only its native CPU library is
missing from that wheel, so the model's own layers run as plain PyTorch.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import TYPE_CHECKING

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm import envs
from vllm.platforms.cpu import CpuPlatform

from attn_backend.integrations.vllm import register, versions
from attn_backend.integrations.vllm.cpu.ops import define_native_ops

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

DEFAULT_CACHE_BYTES = 2**30
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


@contextmanager
def keeping_start_method() -> Iterator[None]:
    """vLLM overrides a choice of "fork"."""
    start_method = os.environ.get(_START_METHOD, "spawn")
    yield
    os.environ[_START_METHOD] = start_method


@contextmanager
def _keeping_prefill_settings(config: VllmConfig) -> Iterator[None]:
    """vLLM's own MLA on a CPU has neither chunked prefill nor prefix caching. Ours has both.

    It also takes pages of 16, where a sparse model's indexer needs larger ones.
    """
    scheduler, cache = config.scheduler_config, config.cache_config
    chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
    prefixes, page_size = cache.enable_prefix_caching, cache.block_size
    yield
    if config.model_config is not None and config.model_config.use_mla:
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
        cache.enable_prefix_caching = prefixes
        if hasattr(config.model_config.hf_text_config, "index_topk"):
            cache.block_size = page_size


def _constant_arguments(kernel: InterpretedFunction) -> list[int]:
    parameters = signature(kernel.fn).parameters.values()
    return [i for i, each in enumerate(parameters) if "constexpr" in str(each.annotation)]


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        define_native_ops()
        # vLLM's combine for context parallelism counts these, which only compiled kernels list.
        InterpretedFunction.constexprs = property(_constant_arguments)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm.v1.sample.ops import topk_topp_sampler

        super().register_triton_kernel_overrides()
        # vLLM's kernel for top-k and top-p fails in the interpreter, and would end the engine.
        topk_topp_sampler.HAS_TRITON = False
        # vLLM's Triton backend, which `compare` runs here, asks this of any device.
        vars(torch.cuda)["get_device_capability"] = lambda device=None: (9, 0)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        parallel = vllm_config.parallel_config
        executor = parallel.distributed_executor_backend
        with keeping_start_method(), _keeping_prefill_settings(vllm_config):
            super().check_and_update_config(vllm_config)
        attention, model = vllm_config.attention_config, vllm_config.model_config
        attention.backend = attention.backend or register()  # vLLM's own needs its CPU library.
        if model is not None and model.is_mm_prefix_lm:
            # As on a GPU: an image's first tokens must see its last.
            vllm_config.scheduler_config.disable_chunked_mm_input = True
        if envs.VLLM_CPU_OMP_THREADS_BIND == "nobind":
            # vLLM gives even a lone worker a process of its own, only to bind its threads.
            parallel.distributed_executor_backend = executor
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False  # It rejects interpreted kernels.
        cache = vllm_config.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            cache.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES  # vLLM would take nearly all the RAM.

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        """Honour the selection, as on a GPU."""
        if (selected := selected_backend or register()) is None:
            raise RuntimeError(versions.mismatch())
        backend = selected.get_class()
        reasons = backend.validate_configuration(
            device_capability=cls.get_device_capability(),
            **attn_selector_config._asdict(),
        )
        if reasons:
            raise ValueError(f"{selected.name} cannot serve this engine: {'; '.join(reasons)}")
        return ".".join(backend.full_cls_name())
