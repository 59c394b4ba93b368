"""Rows of e4m3. They are addressed as bytes: Triton refuses the type on cards that lack it.

e4m3fn has an exponent bias of 7, reaches 448, and has NaN at 0x7F and 0xFF. e4m3fnuz has a bias of
8, reaches 240, and has NaN at 0x80, in the place of -0.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_rows, store_rows
from attn_backend.kernels.triton.kv.policies import Format
from attn_backend.kv import FP8_E4M3, FP8_E4M3_FNUZ, CacheFormat
from attn_backend.spec import Card


@dataclass(frozen=True, kw_only=True)
class _Fp8(Format):
    fnuz: bool
    largest: float
    native: bool
    """Whether the card dequantises it in one instruction."""


def policy(cache_format: CacheFormat, card: Card | None) -> Format:
    return _Fp8(
        element="u8",
        load=_load,
        store=_store,
        fnuz=cache_format == FP8_E4M3_FNUZ,
        largest=cache_format.largest,
        native=card is not None and cache_format == _native_encoding(card),
    )


def _native_encoding(card: Card) -> CacheFormat | None:
    if card.vendor == "amd":
        return {"gfx942": FP8_E4M3_FNUZ, "gfx950": FP8_E4M3}.get(card.gfx)
    return FP8_E4M3 if card.capability >= (8, 9) else None


@triton.jit
def _load(
    rows: tl.tensor, live: tl.tensor, columns: tl.tensor, size: tl.constexpr, fp8: tl.constexpr
) -> tl.tensor:
    return _dequantise(load_rows(rows, live, columns, size), fp8.fnuz, fp8.native)


@triton.jit
def _store(
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    descale: tl.tensor,
    size: tl.constexpr,
    fp8: tl.constexpr,
) -> None:
    scaled = tl.div_rn(values.to(tl.float32), descale[:, None])
    store_rows(rows, live, _quantise(scaled, fp8.fnuz, fp8.largest), size)


@triton.jit
def _dequantise(codes: tl.tensor, fnuz: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """As float16, which holds every value exactly."""
    if native:
        values = codes.to(tl.float8e4b8 if fnuz else tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Copied into float16's fields, every value is too small by 2^(the biases' difference).
        code = codes.to(tl.uint16)
        bits = ((code & 0x80) << 8) | ((code & 0x7F) << 7)
        is_nan = code == 0x80 if fnuz else (code & 0x7F) == 0x7F
        bits = tl.where(is_nan, 0x7E00, bits).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * (128.0 if fnuz else 256.0)
    return values


@triton.jit
def _quantise(values: tl.tensor, fnuz: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """Of float32: to nearest even, and saturating."""
    bias: tl.constexpr = 8 if fnuz else 7
    size = tl.minimum(tl.abs(values), largest)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - bias) << 3)
    # float32's step at this addend is e4m3's smallest value, so the sum does the rounding.
    subnormal = (size + (1 << (21 - bias))).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(size * (1 << (bias - 1)) < 1, subnormal, normal)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    if fnuz:
        sign = tl.where(codes == 0, 0, sign)
    return tl.where(values != values, 0x80 if fnuz else 0x7F, codes | sign).to(tl.uint8)
