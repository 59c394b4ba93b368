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


@cache
def define_native_ops() -> None:
    torch.library.custom_op("_C::init_cpu_memory_env", _init_cpu_memory_env, mutates_args=())
    torch.library.custom_op("_C::prepack_moe_weight", _prepack_moe_weight, mutates_args=["packed"])
    torch.library.custom_op("_C::cpu_fused_moe", _cpu_fused_moe, mutates_args=["out"])
