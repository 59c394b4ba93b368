"""Convert to and from e4m3, which is held as bytes.

e4m3fn has an exponent bias of 7, reaches 448, and has NaN at 0x7F and 0xFF. e4m3fnuz has a bias of
8, reaches 240, and has NaN at 0x80, in the place of -0.
"""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, fnuz: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """As float16, which holds every value exactly."""
    if native:
        values = codes.to(tl.float8e4b8 if fnuz else tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In float16's fields, subnormals included, the value is off by the biases' difference.
        wide = codes.to(tl.uint16)
        bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        is_nan = wide == 0x80 if fnuz else (wide & 0x7F) == 0x7F
        bits = tl.where(is_nan, 0x7E00, bits).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * (128.0 if fnuz else 256.0)
    return values


@triton.jit
def encode(values: tl.tensor, fnuz: tl.constexpr) -> tl.tensor:
    """Of float32: to nearest even, and saturating."""
    bias: tl.constexpr = 8 if fnuz else 7
    size = tl.minimum(tl.abs(values), 240.0 if fnuz else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - bias) << 3)
    # float32's step at this addend is e4m3's smallest value, so the sum does the rounding.
    subnormal = (size + (1 << (21 - bias))).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(size * (1 << (bias - 1)) < 1, subnormal, normal)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    if fnuz:
        sign = tl.where(codes == 0, 0, sign)
    return tl.where(values != values, 0x80 if fnuz else 0x7F, codes | sign).to(tl.uint8)
