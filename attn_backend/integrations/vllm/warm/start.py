"""The part of an engine's start-up that loads our kernels: its layers, then their builders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec

from attn_backend.integrations.vllm import NAME, coverage, flags, hooks, rope
from attn_backend.integrations.vllm.warm import model


def rehearse(model_name: str, vllm_flags: Sequence[str]) -> None:
    """A rehearsal must have begun. It notes the kernels."""
    # vLLM inspects a model's class in a subprocess, which would take it for another platform's.
    registry._run_in_subprocess = lambda inspect_class: inspect_class()
    config = _config(flags.engine_arguments("warm", model_name, vllm_flags))
    hooks.prepare_model(config)
    with model.built(config) as built:
        rope.replace_in(built, config)
        coverage.warn_if_ignored(config, coverage.backends_of_rank(config))
        for name, layer in coverage.attention_layers(config).items():
            backend = layer.get_attn_backend()
            # An indexer's cache has no `impl`, and its builder loads no kernel.
            if backend.get_name() == NAME and hasattr(layer, "impl"):
                # A builder's kernels are those of its layers, however vLLM groups them.
                spec = _cache_spec(layer, config.cache_config.block_size)
                backend.get_builder_cls()(spec, [name], config, torch.device("cpu"))


def _config(arguments: Any) -> Any:
    if (named := flags.named_backend(arguments)) not in (None, NAME):
        raise ValueError(f"these flags select {named}, which loads none of our kernels")
    flags.select_backend(arguments)
    arguments.load_format, arguments.model_loader_extra_config = model.LOAD_FORMAT, {}
    if arguments.speculative_config:
        arguments.speculative_config.pop("draft_load_config", None)
    # One stage then holds the layers of all, and replicas load the same kernels.
    arguments.pipeline_parallel_size = arguments.data_parallel_size = arguments.nnodes = 1
    arguments.data_parallel_size_local = arguments.data_parallel_rank = None
    arguments.enable_expert_parallel = arguments.enable_eplb = False
    arguments.distributed_executor_backend = "mp"
    config = arguments.create_engine_config(flags.AS_A_SERVER)
    if config.model_config.dtype not in current_platform.supported_dtypes:
        raise ValueError("vLLM refuses bfloat16 before sm_80; use --dtype float16")
    return config


def _cache_spec(layer: Any, page_size: int) -> AttentionSpec:
    """Builders read only the page size, and no kernel is compiled for one."""
    problem = layer.impl.problem(layer, page_size)
    return AttentionSpec(
        block_size=page_size,
        num_kv_heads=problem.kv_heads,
        head_size=problem.head_size,
        dtype=problem.kv_dtype,
    )
