"""Rows of FP8. They are addressed as bytes: Triton refuses the types on cards that lack them.

e4m3fn has an exponent bias of 7, reaches 448, and has NaN at 0x7F and 0xFF. e4m3fnuz has a bias of
8, reaches 240, and has NaN at 0x80, in the place of -0. e5m2 is the upper byte of a float16.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_rows, store_rows
from attn_backend.kernels.triton.kv.policies import Format
from attn_backend.kernels.triton.products import native_fp8
from attn_backend.kv import FP8_E4M3, FP8_E4M3_FNUZ, FP8_E5M2, CacheFormat
from attn_backend.spec import Card


@dataclass(frozen=True, kw_only=True)
class _Fp8(Format):
    fraction_bits: int
    bias: int
    fnuz: bool
    largest: float
    native: bool
    """Whether the card dequantises it in one instruction."""
    stays_fp8: bool = False


def policy(cache_format: CacheFormat, card: Card | None) -> Format:
    return _Fp8(
        element="u8",
        load=_load,
        store=_store,
        fraction_bits=2 if cache_format == FP8_E5M2 else 3,
        bias={FP8_E4M3: 7, FP8_E4M3_FNUZ: 8, FP8_E5M2: 15}[cache_format],
        fnuz=cache_format == FP8_E4M3_FNUZ,
        largest=cache_format.largest,
        native=card is not None and cache_format == native_fp8(card),
    )


def for_fp8_product(fp8: Format) -> Format:
    """The same format, loaded as the card's own FP8 type."""
    assert isinstance(fp8, _Fp8) and fp8.native
    return replace(fp8, stays_fp8=True)


@triton.jit
def _load(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    size: tl.constexpr,
    fp8: tl.constexpr,
) -> tl.tensor:
    return dequantise(load_rows(rows, live, first + tl.arange(0, count), size), fp8)


@triton.jit
def _store(
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    descale: tl.tensor,
    size: tl.constexpr,
    fp8: tl.constexpr,
) -> None:
    store_rows(rows, live, quantise(tl.div_rn(values.to(tl.float32), descale[:, None]), fp8), size)


@triton.jit
def dequantise(codes: tl.tensor, fp8: tl.constexpr) -> tl.tensor:
    """As float16, which holds every value exactly, unless it `stays_fp8`."""
    if fp8.native:
        values = codes.to(tl.float8e4b8 if fp8.fnuz else tl.float8e4nv, bitcast=True)
        if not fp8.stays_fp8:
            values = values.to(tl.float16)
    elif fp8.fraction_bits == 2:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        # Copied into float16's fields, every value is too small by 2^(the biases' difference).
        code = codes.to(tl.uint16)
        bits = ((code & 0x80) << 8) | ((code & 0x7F) << 7)
        is_nan = code == 0x80 if fp8.fnuz else (code & 0x7F) == 0x7F
        bits = tl.where(is_nan, 0x7E00, bits).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * (128.0 if fp8.fnuz else 256.0)
    return values


@triton.jit
def quantise(values: tl.tensor, fp8: tl.constexpr) -> tl.tensor:
    """Of float32: to nearest even, and saturating."""
    dropped: tl.constexpr = 23 - fp8.fraction_bits
    size = tl.minimum(tl.abs(values), fp8.largest)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = rounded - ((127 - fp8.bias) << fp8.fraction_bits)
    # float32's step at this addend is the format's smallest value, so the sum does the rounding.
    subnormal = (size + (1 << (dropped + 1 - fp8.bias))).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(size * (1 << (fp8.bias - 1)) < 1, subnormal, normal)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    if fp8.fnuz:
        sign = tl.where(codes == 0, 0, sign)
    return tl.where(values != values, 0x80 if fp8.fnuz else 0x7F, codes | sign).to(tl.uint8)
