"""What a right kernel may lose on given inputs, to its 16-bit weights and to its logits' rounding.

Both are the float64 reference with another last step.
"""

from __future__ import annotations

from functools import partial

import torch

from attn_backend import reference
from attn_backend.kernels.cards import describe
from attn_backend.kernels.gradients import logit_noise
from attn_backend.kernels.selection import FAMILIES, families_on
from attn_backend.spec import FP8S, Problem
from attn_backend.verify.inputs import Inputs

_FP8_CORE_STEP = 2.0**-14
"""Hopper's FP8 tensor cores truncate the products and the running sum to 14 bits of the largest."""
_TANH_ERROR = 2.0**-11  # of the instruction, relative to its result
_DECODE_ROWS = 16  # A call that promises no more rows for each KV head gets a decode kernel.


def with_rounded_weights(inputs: Inputs, dtype: torch.dtype) -> torch.Tensor:
    """Plain attention whose logits are exact, and whose weights are rounded to `dtype`."""

    def average(
        logits: torch.Tensor, values: torch.Tensor, sizes: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        weights, lse = reference.softmax(logits)
        return reference.weighted_sum(weights.to(dtype).double(), values), lse

    return reference.attention(**inputs.tensors, average=average)[0]


def logit_allowance(inputs: Inputs, kernel: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """How far the logits' rounding can move each output and LSE. It grows with the logits' size."""
    case = inputs.case
    average = partial(
        _spread,
        head_size=case.head_size,
        softcap=case.softcap,
        # A compact cache's keys are dequantised, and q may be rotated, to q's own precision.
        operand_step=torch.finfo(case.q_dtype).eps if case.kv_format else 0.0,
        fp8_cores=_can_use_fp8_cores(inputs, kernel),
    )
    out, lse = reference.attention(**inputs.tensors, average=average)
    return out, lse.clamp(min=0)


def _spread(
    logits: torch.Tensor,
    values: torch.Tensor,
    sizes: torch.Tensor,
    *,
    head_size: int,
    softcap: float,
    operand_step: float,
    fp8_cores: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    error = logit_noise(head_size) * sizes + _TANH_ERROR * sizes.clamp(max=softcap)
    error = (error + operand_step / 2 * sizes / head_size**0.5).expand_as(logits)
    if fp8_cores:
        # Truncations of mixed signs add up at random. A large logit's mostly point towards 0.
        bias = head_size / 12 * logits.abs().nan_to_num(posinf=0).minimum(sizes)
        error = error + _FP8_CORE_STEP * (3 * sizes + bias)

    # A weight that rises pulls the output towards its value. The values are independent, so the
    # pulls add as squares, which gives 0.7 of the largest move between two keys.
    weights, lse = reference.softmax(logits)
    risen = (logits - lse + error).clamp(max=0).exp().nan_to_num(0)
    squares = (risen - weights).square()
    out = reference.weighted_sum(weights, values)
    variance = reference.weighted_sum(squares, values.square())
    variance += out * (out * squares.sum(-1, True) - 2 * reference.weighted_sum(squares, values))
    # What all logits lose alike leaves the output alone, but not the LSE.
    return 1.5 * variance.clamp(min=0).sqrt(), 3 * error.amax(-1, keepdim=True)


def _can_use_fp8_cores(inputs: Inputs, kernel: str | None) -> bool:
    """Without `kernel`, any family that runs on the inputs' device may have served."""
    case, (q, k, v) = inputs.case, (inputs.tensors[name] for name in "qkv")
    if q.dtype not in FP8S or case.layout == "indexed":
        return False
    few_rows = case.bounded and max(inputs.rows, default=0) * case.group_size <= _DECODE_ROWS
    if few_rows and not case.batch_invariant and k.shape[-1] == v.shape[-1]:
        return False
    problem = Problem(
        q_heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_size=k.shape[-1],
        value_size=v.shape[-1],
        q_dtype=q.dtype,
        kv_dtype=k.dtype,
        out_dtype=inputs.out.dtype,
    )
    card = describe(q.device)
    names = families_on(card) if kernel is None else [kernel]
    return any(FAMILIES[name].multiplies_in_fp8(card, problem) for name in names)
