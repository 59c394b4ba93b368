"""From q·k to a score. A score times its unit is the logit; softmax.py says why they are apart."""

import torch
import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_factor
from attn_backend.kernels.triton.device.softmax import LOG2_E
from attn_backend.kernels.triton.records import Logits

_SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def load_scale(logits: Logits, request: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    scale = logits.softmax_scale * load_factor(logits.request_scales, request, 0)
    scale *= load_factor(logits.q_descale, request, kv_head)
    scale *= load_factor(logits.k_descale, request, kv_head)
    # Small factors can multiply to 0, which would turn a masked score of -inf into NaN.
    return tl.where(scale == 0, _SMALLEST_SCALE, scale)


@triton.jit
def score_unit(scale: tl.tensor, softcap: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    unit = softcap if variant.softcap else scale
    if variant.alibi:
        unit = tl.full([], 1.0, tl.float32)
    return unit


@triton.jit
def to_scores(
    products: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    slope: tl.tensor,
    distance: tl.tensor,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and the same before ALiBi. Under a softcap those are the tanh."""
    unbiased = _tanh(products * (scale / softcap)) if variant.softcap else products
    scores = unbiased
    if variant.alibi:
        # Fused by hand, so that every kernel rounds it alike.
        unit = softcap if variant.softcap else scale
        scores = tl.fma(unbiased, unit, -slope * tl.abs(distance))
    return scores, unbiased


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the closed form cancels, and a large cap would magnify that, so a series serves."""
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    closed = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(square < 0.09, x + x * square * series, closed)
