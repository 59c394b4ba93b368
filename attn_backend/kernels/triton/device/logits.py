"""From q·k to a logit, in units of log 2."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_factor
from attn_backend.kernels.triton.device.softmax import LOG2_E
from attn_backend.kernels.triton.device.work import Rows
from attn_backend.kernels.triton.records import Logits


@triton.jit
def load_scale(logits: Logits, rows: Rows) -> tl.tensor:
    scale = logits.softmax_scale * load_factor(logits.request_scales, rows.request, 0)
    scale *= load_factor(logits.q_descale, rows.request, rows.kv_head)
    return scale * load_factor(logits.k_descale, rows.request, rows.kv_head)


@triton.jit
def scale_and_cap(
    products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, capped: tl.constexpr
) -> tl.tensor:
    if capped:
        logits = _tanh(products * (scale / softcap)) * softcap * LOG2_E
    else:
        logits = products * (scale * LOG2_E)
    return logits


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the closed form cancels, and a large cap would magnify that, so a series serves."""
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    closed = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(square < 0.09, x + x * square * series, closed)
