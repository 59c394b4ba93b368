"""The online softmax, from the first key to the stored row.

A *score* is a logit before its last factor, the `unit`. The maximum is subtracted from the scores,
and only then is the unit applied. The largest score thus weighs exactly 1 however large it is,
which it would not if a product were rounded for the maximum and fused into the subtraction.
"""

import math

import torch
import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_factor, locate, present
from attn_backend.kernels.triton.device.work import Rows
from attn_backend.kernels.triton.records import Results, Sinks, Softmax

LOG2_E = tl.constexpr(math.log2(math.e))
NO_WEIGHT = tl.constexpr(-math.inf)
# A finite start for the running maximum keeps rows without keys free of inf - inf.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def weight_exponent(product: torch.dtype) -> int:
    """Weights are multiplied by 2 to this power before they are rounded to `product`.

    float16 would round every weight below 2^-25 to 0, and thousands of those add up.
    """
    return 15 if product == torch.float16 else 0


@triton.jit
def begin(rows: tl.constexpr, columns: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fields of a `Softmax` over no keys."""
    row_max = tl.full([rows], LOWEST, tl.float32)
    return row_max, tl.zeros([rows], tl.float32), tl.zeros([rows, columns], tl.float32)


@triton.jit
def across_keys(factor: tl.tensor) -> tl.tensor:
    """One value, or one for each row, as a factor on [rows, keys]."""
    by_row = factor  # Assigning makes a tensor of a constant.
    if len(by_row.shape) > 0:
        by_row = by_row[:, None]
    return by_row


@triton.jit
def softmax_step(
    row_max: tl.tensor, scores: tl.tensor, unit: tl.tensor, exponent: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum, the factor on the sums so far, and the weights of `scores` [rows, n].

    The weights are 2^`exponent` times too large. `unit` is one value, or [rows].
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    log2_weights = (scores - new_max[:, None]) * across_keys(unit * LOG2_E)
    if exponent:
        log2_weights += exponent
    return new_max, tl.exp2((row_max - new_max) * (unit * LOG2_E)), tl.exp2(log2_weights)


@triton.jit
def largest_logit(row_max: tl.tensor, row_sum: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Of a largest score. The select also keeps the product from fusing into a subtraction."""
    return tl.where(row_sum == 0, LOWEST, row_max * unit)


@triton.jit
def add_sink(
    row_max: tl.tensor, row_sum: tl.tensor, sinks: Sinks, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new largest logit, the factor on the keys' weights, and the new sum."""
    sink = tl.maximum(
        _load_sink(sinks.float32, head),
        tl.maximum(_load_sink(sinks.float16, head), _load_sink(sinks.bfloat16, head)),
    )
    row_max, decay, weight = softmax_step(row_max, sink[:, None], 1.0, 0)
    return row_max, decay, row_sum * decay + tl.sum(weight, 1)


@triton.jit
def log_sum_exp(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return row_max + tl.log2(row_sum) * (1 / LOG2_E)


@triton.jit
def finish(softmax: Softmax, rows: Rows, results: Results, variant: tl.constexpr) -> None:
    """Add the sink, normalise, and store the output and the LSE."""
    row_max, decay, row_sum = add_sink(softmax.row_max, softmax.row_sum, results.sinks, rows.head)
    factor = tl.div_rn(decay, tl.where(row_sum == 0, 1.0, row_sum))
    factor *= load_factor(results.v_descale, rows.request, rows.kv_head)
    out = locate(results.out, rows.request, rows.token, rows.head)
    descale = load_factor(results.out_descale, 0, 0) + tl.zeros_like(factor)
    out_format: tl.constexpr = variant.out_format
    out_format.store(
        out, rows.owned, softmax.output * factor[:, None], descale, variant.value_size, out_format
    )
    lse = locate(results.lse, rows.request, rows.token, rows.head)
    tl.store(lse, log_sum_exp(row_max, row_sum), mask=rows.owned & present(results.lse.address))


@triton.jit
def _load_sink(sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    given = present(sinks)
    return tl.where(given, tl.load(sinks + head, mask=given).to(tl.float32), NO_WEIGHT)
