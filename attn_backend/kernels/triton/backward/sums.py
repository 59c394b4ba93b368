"""Sum the logits' gradients times q or k, without losing the small ones to float16.

Those gradients are weights times numbers of any size, so no fixed factor suits them. In float16
each row is divided by its `size`, a power of two that follows its largest gradient so far.
"""

import triton
import triton.language as tl

_SMALLEST_SIZE = tl.constexpr(2.0**-100)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_RECIPROCAL_BITS = tl.constexpr(0x7F000000)  # Less a power of two's bits, it gives 1 over that.
_SCALED_LARGEST = tl.constexpr(2.0**14)  # A row's largest gradient becomes 1 to 2 times this.


@triton.jit
def begin_sum(rows: tl.constexpr, columns: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sum of nothing, and its rows' sizes."""
    return tl.zeros([rows, columns], tl.float32), tl.full([rows], _SMALLEST_SIZE, tl.float32)


@triton.jit
def add_product(
    total: tl.tensor, size: tl.tensor, d_logits: tl.tensor, operand: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if operand.dtype == tl.float16:
        largest = tl.maximum(size, tl.max(tl.abs(d_logits), 1) * (1 / _SCALED_LARGEST))
        bits = largest.to(tl.int32, bitcast=True) & _EXPONENT_BITS
        reciprocal = (-bits + _RECIPROCAL_BITS).to(tl.float32, bitcast=True)
        total *= (size * reciprocal)[:, None]
        d_logits *= reciprocal[:, None]
        size = bits.to(tl.float32, bitcast=True)
    return tl.dot(d_logits.to(operand.dtype), operand, total, input_precision="ieee"), size


@triton.jit
def end_sum(
    total: tl.tensor, size: tl.tensor, scale: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    """The sum times `scale`, and without the weights' factor."""
    if variant.product == tl.float16:
        total *= (size * 0.5**variant.weight_exponent)[:, None]
    return total * scale
