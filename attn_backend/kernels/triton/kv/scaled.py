"""The rows of a compact cache: codes, and then a word that holds the row's scale.

Rows start on 4-byte boundaries only, so they are read and written as words.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_rows, store_rows
from attn_backend.kernels.triton.kv import fp8
from attn_backend.kernels.triton.kv.policies import Format
from attn_backend.kernels.triton.kv.rotation import rotate
from attn_backend.kv import CACHE_FORMATS, SMALLEST_SCALE, CacheFormat
from attn_backend.spec import Card

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves an integer in a float's low bits.
_ROUNDER_BITS = tl.constexpr(0x4B400000)


@dataclass(frozen=True, kw_only=True)
class _Scaled(Format):
    bits: int
    groups: int
    largest: float
    floats: Format | None
    """The format of the codes, if they are FP8."""


def policy(cache_format: CacheFormat, card: Card | None) -> Format:
    dtype = cache_format.dtype
    return _Scaled(
        element="u8",
        load=_load,
        store=_store,
        rotated=cache_format.rotated,
        bits=cache_format.bits,
        groups=cache_format.groups,
        largest=float(cache_format.largest),
        floats=fp8.policy(CACHE_FORMATS[dtype], card) if dtype.is_floating_point else None,
    )


@triton.jit
def _load(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    size: tl.constexpr,
    scaled: tl.constexpr,
) -> tl.tensor:
    """Rotated rows come at the length that they had before."""
    in_word: tl.constexpr = 32 // scaled.bits
    starts = rows.to(tl.pointer_type(tl.int32))
    words = load_rows(
        starts, live, first // in_word + tl.arange(0, count // in_word), size // in_word
    )
    scale_word = tl.load(starts + size // in_word, mask=live, other=0)[:, None]
    # Shifting a code to the top and back extends its sign.
    to_top = 32 - scaled.bits * (tl.arange(0, in_word) + 1)
    codes = tl.reshape(words[:, :, None] << to_top, [rows.shape[0], count]) >> (32 - scaled.bits)
    floats: tl.constexpr = scaled.floats  # Triton 3.6 passes on no attribute of a constant.
    if floats is not None:
        values = fp8.dequantise(codes.to(tl.uint8), floats)
    elif scaled.bits == 4:
        column = (first + tl.arange(0, count))[None, :]
        if scaled.groups == 2:
            half = scale_word >> 4 * (column & 4)
            scale_word = ((half & 0xFFF0) << 15) | (half & 15)
        values = tl.where(column < size, (codes & 15) - (scale_word & 15), 0)
        scale_word &= -16
    else:
        values = codes
    scale = scale_word.to(tl.float32, bitcast=True)
    if scaled.rotated:
        scale *= (size & -size) ** -0.5
    return values.to(tl.float32) * scale


@triton.jit
def _store(
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    descale: tl.tensor,
    size: tl.constexpr,
    scaled: tl.constexpr,
) -> None:
    """The arithmetic is that of the other families, to the bit."""
    values = values.to(tl.float32)
    if scaled.rotated:
        values = rotate(values, size)
    if scaled.groups == 2:
        is_late = (tl.arange(0, values.shape[1]) & 4)[None, :] != 0
        early, low_half = _nibbles(tl.where(is_late, 0.0, values), 2)
        late, high_half = _nibbles(tl.where(is_late, values, 0.0), 2)
        codes, scale_word = tl.where(is_late, late, early), low_half | (high_half << 16)
    elif scaled.bits == 4:
        codes, scale_word = _nibbles(values, 1)
    else:
        scale_word = _scale_bits(_largest_size(values), scaled.largest)
        floats: tl.constexpr = scaled.floats
        if floats is not None:
            codes = fp8.quantise(values * _inverse(scale_word), floats).to(tl.int32)
        else:
            codes = _round(values * _inverse(scale_word), scaled.largest)

    in_word: tl.constexpr = 32 // scaled.bits
    codes = tl.reshape(codes, [values.shape[0], values.shape[1] // in_word, in_word])
    words = tl.sum((codes & ((1 << scaled.bits) - 1)) << scaled.bits * tl.arange(0, in_word), 2)
    starts = rows.to(tl.pointer_type(tl.int32))
    store_rows(starts, live, words, size // in_word)
    store_rows(starts + size // in_word, live, scale_word, 1)


@triton.jit
def _nibbles(values: tl.tensor, groups: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes, and the word or the half of one that holds their scale and zero."""
    below = _largest_size(tl.where(values < 0, values, 0.0))
    bits = _scale_bits(_largest_size(tl.where(values < 0, 0.0, values)) + below, 15.0)
    if groups == 2:
        bits = (tl.minimum(bits, 0x7FC00000) + 0x40000) & 0x7FF80000
    zero = _round(below * _inverse(bits), 15.0)
    codes = tl.minimum(tl.maximum(_round(values * _inverse(bits), 15.0) + zero, 0), 15)
    return codes, ((bits >> 15 * (groups - 1)) & -16) | (zero & 15)


@triton.jit
def _scale_bits(span: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    scale = span * (1 / largest)
    return tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale).to(tl.int32, bitcast=True)


@triton.jit
def _inverse(bits: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(bits.shape, 1, tl.float32), bits.to(tl.float32, bitcast=True))


@triton.jit
def _largest_size(values: tl.tensor) -> tl.tensor:
    """As [rows, 1]. Comparing bits keeps a NaN."""
    bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def _round(values: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """To nearest even. The clamp also keeps a product from fusing with the sum."""
    clamped = tl.minimum(tl.maximum(values, -largest), largest)
    return (clamped + _ROUNDER).to(tl.int32, bitcast=True) - _ROUNDER_BITS
