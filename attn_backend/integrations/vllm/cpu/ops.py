"""PyTorch versions of the operators that vLLM's CPU worker expects from its native library."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch.nn import functional


def _clamped_swiglu(projected: torch.Tensor) -> torch.Tensor:
    """gpt-oss's activation: gates and values alternate, and both are clamped at 7."""
    gate = projected[:, 0::2].clamp(max=7.0)
    value = projected[:, 1::2].clamp(-7.0, 7.0)
    return gate * torch.sigmoid(1.702 * gate) * (value + 1)


def _gated(gate: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    def activate(projected: torch.Tensor) -> torch.Tensor:
        gates, values = projected.chunk(2, dim=-1)
        return gate(gates) * values

    return activate


_ACTIVATIONS = {
    "swigluoai": _clamped_swiglu,
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(torch.nn.GELU(approximate="tanh")),
}


def _init_cpu_memory_env(memory_nodes: list[int]) -> None:
    """Natively this binds the worker to NUMA nodes. Here the operating system places memory."""


def _prepack_moe_weight(weight: torch.Tensor, packed: torch.Tensor, isa: str) -> None:
    """PyTorch reads the plain layout on any instruction set."""
    packed.copy_(weight)


def _cpu_fused_moe(
    out: torch.Tensor,  # [tokens, hidden]
    hidden: torch.Tensor,  # [tokens, hidden]
    up: torch.Tensor,  # [experts, 2 * intermediate, hidden]
    down: torch.Tensor,  # [experts, hidden, intermediate]
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    routing_weights: torch.Tensor,  # [tokens, choices]
    routed_experts: torch.Tensor,  # [tokens, choices]
    already_weighted: bool,
    activation: str,
    isa: str,
) -> None:
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in range(up.shape[0]):
        tokens, choices = torch.where(routed_experts == expert)
        inner = functional.linear(hidden[tokens], up[expert], _row(up_bias, expert))
        result = functional.linear(
            _ACTIVATIONS[activation](inner), down[expert], _row(down_bias, expert)
        ).float()
        if not already_weighted:
            result *= routing_weights[tokens, choices, None]
        total.index_add_(0, tokens, result)
    out.copy_(total)


def _row(biases: torch.Tensor | None, expert: int) -> torch.Tensor | None:
    return None if biases is None else biases[expert]


def _rms_norm(out: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    """A DFlash drafter calls this directly. A 2-D `weight` has a row for each of `rows[i]`."""
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (rows.dim() - 2), -1)
    out.copy_(functional.rms_norm(rows.float(), rows.shape[-1:], eps=epsilon) * weight)


def _rotary_embedding(
    positions: torch.Tensor,  # [tokens]
    query: torch.Tensor,  # [tokens, heads * head_size]
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,  # [positions, rotary size]
    is_neox: bool,
) -> None:
    """RoPE in place, which a DFlash drafter also calls directly."""
    cos, sin = cos_sin_cache[positions, None].chunk(2, dim=-1)
    for tensor in (query,) if key is None else (query, key):
        rotary = tensor.view(len(positions), -1, head_size)[..., : cos_sin_cache.shape[-1]]
        x, y = rotary.chunk(2, dim=-1) if is_neox else (rotary[..., 0::2], rotary[..., 1::2])
        x[:], y[:] = x * cos - y * sin, y * cos + x * sin


@cache
def define_native_ops() -> None:
    torch.library.custom_op("_C::init_cpu_memory_env", _init_cpu_memory_env, mutates_args=())
    torch.library.custom_op("_C::prepack_moe_weight", _prepack_moe_weight, mutates_args=["packed"])
    torch.library.custom_op("_C::cpu_fused_moe", _cpu_fused_moe, mutates_args=["out"])
    torch.library.custom_op("_C::rms_norm", _rms_norm, mutates_args=["out"])
    torch.library.custom_op(
        "_C::rotary_embedding", _rotary_embedding, mutates_args=["query", "key"]
    )
