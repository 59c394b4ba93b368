"""Give a model our RoPE kernel, which overlaps with the start of attention.

`torch.compile` makes two launches of RoPE, and attention can start only after both. But it also
merges RoPE with a norm or a quantisation of q, so only layers that have neither are changed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from attn_backend.call import readable
from attn_backend.integrations.vllm.layer import Layer
from attn_backend.integrations.vllm.support import logger
from attn_backend.kernels.cuda import rope
from attn_backend.kernels.selection import cuda_target

_MODELS = "vllm.model_executor.models"
_OWNERS = {
    f"{_MODELS}.gpt_oss.OAIAttention",
    f"{_MODELS}.llama.LlamaAttention",
    f"{_MODELS}.mistral.MistralAttention",
    f"{_MODELS}.mixtral.MixtralAttention",
}
"""Their RoPE takes slices of one projection, and attention takes its results."""


class OverlappingRope(nn.Module):
    """vLLM's module stays in the model, so that sleep and reloading look after its table."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _rotate(positions, query, key, self.original.cos_sin_cache)


def install(worker: Any) -> None:
    """Runs on every rank, before the model is compiled."""
    replace_in(worker.model_runner.get_model(), worker.vllm_config)


def replace_in(model: Any, config: Any) -> None:
    dtype = config.model_config.dtype
    for owner in [each for each in model.modules() if _gains(each)]:
        table = owner.rotary_emb.cos_sin_cache
        owner.rotary_emb = OverlappingRope(owner.rotary_emb)
        q, k = (table.new_empty(0, size, dtype=dtype) for size in (owner.q_size, owner.kv_size))
        owner.rotary_emb(table.new_empty(0, dtype=torch.int64), q, k)  # This compiles the kernel.
        logger.info_once("attn_backend overlaps this model's RoPE with attention.")


def _gains(owner: Any) -> bool:
    if f"{type(owner).__module__}.{type(owner).__name__}" not in _OWNERS:
        return False
    own = owner.rotary_emb
    is_plain = all(
        getattr(type(own), name, None) is getattr(RotaryEmbedding, name)
        for name in ("forward", "forward_native", "forward_cuda")
    )
    return (
        is_plain
        and own.is_neox_style
        and own.rotary_dim == own.head_size
        and own.head_size % rope.HEAD_STEP == 0
        and isinstance(owner.attn.impl, Layer)
        and owner.attn.impl.overlaps_rope
        and not getattr(owner, "do_llama_4_scaling", False)
    )


@torch.library.custom_op("attn_backend::rope", mutates_args=())
def _rotate(
    positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, table: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    target = cuda_target(q.device)
    assert target is not None
    return rope.rotate(target, positions.long().contiguous(), readable(q), readable(k), table)


@_rotate.register_fake
def _new_results(
    positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, table: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)
