"""Spell tensors out as the members of `AttentionParams`."""

from __future__ import annotations

import torch

from attn_backend.kv import CONTIGUOUS, INDEXED, PAGED
from attn_backend.spec import CacheWrite, Operands, Scoring

KEY_SOURCES = (CONTIGUOUS, PAGED, INDEXED)
"""In the order of `csrc/kv/source.cuh`. The last has kernels of its own."""
SINK_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def byte_strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Along pages or requests (0 if it has no such axis), tokens and heads."""
    strides, size = tensor.stride(), tensor.itemsize
    return strides[0] * size if len(strides) == 4 else 0, strides[-3] * size, strides[-2] * size


def factor_strides(factors: torch.Tensor | None) -> tuple[int, int]:
    """Along requests and heads; 0 where one value serves all."""
    if factors is None or factors.numel() == 1:
        return 0, 0
    strides = factors.stride()
    return strides[0] if len(strides) == 2 else 0, strides[-1] if factors.shape[-1] > 1 else 0


def layout_arguments(operands: Operands) -> dict[str, float]:
    """All but the operands' addresses."""
    q, k, v, out, lse = operands
    a: dict[str, float] = {"cache_slots": min(k.shape[0] * k.shape[1], 2**31 - 1)}
    a["q_request_stride"], a["q_token_stride"], a["q_head_stride"] = byte_strides(q)
    a["k_page_stride"], a["k_token_stride"], a["k_head_stride"] = byte_strides(k)
    a["v_page_stride"], a["v_token_stride"], a["v_head_stride"] = byte_strides(v)
    a["out_request_stride"], a["out_token_stride"], a["out_head_stride"] = byte_strides(out)
    lse_strides = (0, 0, 0) if lse is None else (0, *lse.stride())[-3:]
    a["lse_request_stride"], a["lse_head_stride"], a["lse_token_stride"] = lse_strides
    return a


NO_WRITE = dict.fromkeys(
    (
        *("slots", "new_k", "new_v", "new_tokens_are_bf16"),
        *(f"new_{name}_{axis}_stride" for name in "kv" for axis in ("token", "head")),
    ),
    0,
)


def write_arguments(write: CacheWrite) -> dict[str, float]:
    """The caches and their descales are those that attention reads."""
    a: dict[str, float] = {
        "slots": write.slots.data_ptr(),
        "new_k": write.key.data_ptr(),
        "new_v": write.value.data_ptr(),
        "new_tokens_are_bf16": write.key.dtype == torch.bfloat16,
    }
    _, a["new_k_token_stride"], a["new_k_head_stride"] = byte_strides(write.key)
    _, a["new_v_token_stride"], a["new_v_head_stride"] = byte_strides(write.value)
    return a


def scale_arguments(scoring: Scoring) -> dict[str, float]:
    """The part of `scoring` that the backward pass takes too."""
    sinks = scoring.sinks
    return {
        "softmax_scale": scoring.softmax_scale,
        "request_scales": address(scoring.request_scales),
        "sinks": address(sinks),
        "sink_type": 0 if sinks is None else SINK_TYPES[sinks.dtype],
    }


def scoring_arguments(scoring: Scoring) -> dict[str, float]:
    a = scale_arguments(scoring) | {
        "q_descale": address(scoring.q_descale),
        "k_descale": address(scoring.k_descale),
        "v_descale": address(scoring.v_descale),
        "out_descale": address(scoring.out_descale),
        "alibi_slopes": address(scoring.alibi_slopes),
    }
    a["alibi_request_stride"], a["alibi_head_stride"] = factor_strides(scoring.alibi_slopes)
    a["q_descale_request_stride"], a["q_descale_head_stride"] = factor_strides(scoring.q_descale)
    a["k_descale_request_stride"], a["k_descale_head_stride"] = factor_strides(scoring.k_descale)
    a["v_descale_request_stride"], a["v_descale_head_stride"] = factor_strides(scoring.v_descale)
    return a
