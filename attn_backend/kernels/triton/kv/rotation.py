"""The rotation of a compact cache's rows: signs, then a Hadamard transform, block by block."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_rows
from attn_backend.kv import ROTATION_SIGNS

_SIGNS = tl.constexpr(ROTATION_SIGNS)


@triton.jit
def rotate(rows: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Whole float32 rows, as they are stored. It lengthens them by the root of the block."""
    return _hadamard(rows * _signs(tl.arange(0, rows.shape[1]), size), size & -size)


@triton.jit
def rotate_back(rows: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """It keeps the rows' lengths."""
    signs = _signs(tl.arange(0, rows.shape[1]), size)
    return _hadamard(rows, size & -size) * (signs * (size & -size) ** -0.5)


@triton.jit
def load_rotated(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, count: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """`count` columns of rotated queries, from a multiple of that on. It keeps their lengths."""
    block: tl.constexpr = size & -size
    sums = tl.zeros([rows.shape[0], count], tl.float32)
    # A wider block's transform is that of a signed sum of its parts.
    for part in tl.static_range(0, block, count):
        start = first - first % block + part
        columns = start + tl.arange(0, count)
        sign = _parity_sign(first & part)
        sums += load_rows(rows, live, columns, size).to(tl.float32) * (_signs(columns, size) * sign)
    return _hadamard(sums, block) * block**-0.5


@triton.jit
def _parity_sign(bits: tl.tensor) -> tl.tensor:
    for shift in tl.static_range(4):
        bits ^= bits >> (8 >> shift)
    return 1 - 2 * (bits & 1)


@triton.jit
def _signs(columns: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """As [1, columns]."""
    place = columns % (size & -size)
    bits = tl.zeros_like(place)
    for first in tl.static_range(0, size & -size, 16):
        bits = tl.where(place >= first, (_SIGNS >> first) & 0xFFFF, bits)
    return (1 - 2 * ((bits >> place % 16) & 1)).to(tl.float32)[None, :]


@triton.jit
def _hadamard(rows: tl.tensor, block: tl.constexpr) -> tl.tensor:
    for stage in tl.static_range(9):
        if 2 << stage <= block and 2 << stage <= rows.shape[1]:
            rows = _butterfly(rows, 1 << stage)
    return rows


@triton.jit
def _butterfly(rows: tl.tensor, apart: tl.constexpr) -> tl.tensor:
    """An integer sum of two values' bits, less one's own, fetches the other in any layout."""
    pairs = tl.reshape(rows, [rows.shape[0], rows.shape[1] // (2 * apart), 2, apart])
    bits = pairs.to(tl.int32, bitcast=True)
    other = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    is_second = tl.arange(0, 2)[None, None, :, None] == 1
    return tl.reshape(other + tl.where(is_second, -pairs, pairs), rows.shape)
