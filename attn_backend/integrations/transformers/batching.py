"""What continuous batching needs of a model, and the settings that suit our kernels."""

from __future__ import annotations

import logging
from copy import copy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import utils

from attn_backend.checks import ALIGNMENT
from attn_backend.integrations.transformers.paged import refusal
from attn_backend.kernels.cards import describe
from attn_backend.kernels.pytorch import TorchFamily
from attn_backend.kernels.selection import select
from attn_backend.spec import Problem

_log = logging.getLogger(__name__)


def prepare(model: PreTrainedModel, given: Any) -> Any:
    """Check `model`, and fill in a copy of its `ContinuousBatchingConfig`.

    transformers turns CUDA graphs and asynchronous batching on only under FlashAttention's name.
    """
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
        places = " and ".join(sorted(devices))
        raise refusal(f"it lies on {places}, and the cache on one device", "load it on one, ")
    text = model.config.get_text_config()
    layers = text.per_layer_config if text.is_heterogeneous else [text]
    problems = {_problem(layer, model.dtype, given.page_size) for layer in layers}
    on_torch = TorchFamily.name in {select(describe(model.device), each).name for each in problems}

    config = copy(given)
    if model.device.type != "cuda":
        if config.use_cuda_graph is None:
            config.use_cuda_graph = False  # transformers asks the machine, and not the model.
        return config
    if on_torch and any(config.cuda_graph_booleans):
        raise ValueError(
            "this model's attention runs on the torch family, which a CUDA graph cannot capture; "
            "leave use_cuda_graph unset, or load the model in float16"
        )
    if config.use_cuda_graph is None:
        cause = "the torch family reads lengths on the host" if on_torch else _may_wait(model)
        if cause:
            _log.warning("Continuous batching runs without CUDA graphs: %s", cause)
        config.use_cuda_graph = not cause and not _compiles_graphs(config)
    if config.use_async_batching is None:
        config.use_async_batching = any(config.cuda_graph_booleans)
    return config


def _problem(config: Any, dtype: torch.dtype, page_size: int) -> Problem:
    """A layer as the config describes it, so that a forced family can refuse it at once."""
    heads = config.num_attention_heads
    if getattr(config, "kv_lora_rank", None) is None:
        kv_heads = utils.find_num_key_value_heads(config)
        head_size = value_size = utils.find_head_dim(config)
    else:
        kv_heads, value_size = heads, config.v_head_dim
        head_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    return Problem(
        q_heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=value_size,
        q_dtype=dtype,
        kv_dtype=dtype,
        out_dtype=dtype,
        page_size=page_size,
        window=(-1, 0),
        aligned=(head_size | value_size) * dtype.itemsize % ALIGNMENT == 0,
    )


def _may_wait(model: PreTrainedModel) -> str | None:
    """What in a forward pass may wait for the GPU, and would so break a capture."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", "")
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if kind in ("dynamic", "longrope"):
                return f"{kind} RoPE reads positions on the host"
    has_experts = any("experts" in name for name, _ in model.named_modules())
    if has_experts and model.config._experts_implementation != "batched_mm":
        return "experts may route on the host; if these do not, set use_cuda_graph"
    if not model._can_compile_fullgraph:
        return f"{type(model).__name__} may branch on a tensor; if it does not, set use_cuda_graph"
    return None


def _compiles_graphs(config: Any) -> bool:
    """Whether `torch.compile` is to capture graphs of its own."""
    compiled = filter(None, (config.varlen_compile_config, config.decode_compile_config))
    return any(each.mode in ("reduce-overhead", "max-autotune") for each in compiled)
