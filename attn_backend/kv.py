"""Where keys come from, and how they are stored: the two records that kernels are selected by.

CUDA, Triton and PyTorch each implement every record here once, and find it by its `name`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class KeySource:
    """Which rows of k and v hold a request's keys."""

    name: str


CONTIGUOUS = KeySource("contiguous")
"""Consecutive rows of a padded or packed tensor."""
PAGED = KeySource("paged")
"""The pages that the request's row of the block table lists."""
INDEXED = KeySource("indexed")
"""The slots of a paged cache that a query's own list names. Each query is a request."""


SCALE_BYTES = 4
SMALLEST_SCALE = 1e-6  # which a row of zeros gets, as in vLLM
ROTATION_SIGNS = int(
    "75625346365fdb8932d9dff1cfc7869167fc4ca6e46ae22557563834b291e3cc"
    "05dfbc5fcdf467b754503bbeb55b747e9480abc759bbc2937f7fca4e9a8ca6f2",
    16,
)
"""Bit i is set if a rotation negates column i of each block. They are vLLM's, and never change."""


@dataclass(frozen=True)
class CacheFormat:
    """How a row, which is one head of one token's key or value, is stored."""

    name: str
    dtype: torch.dtype
    """Of its elements. Those of uint8 are 4-bit codes, two to a byte, the even column's lower."""
    quantised: bool = False
    """Whether a row is stored divided by a factor and rounded, and is dequantised to be read."""
    scaled: bool = False
    """Whether that factor is the row's own, and follows its codes as a float32. With 4-bit codes,
    its lowest four bits are the code of zero. Tensors hold such rows as bytes."""
    rotated: bool = False
    """Whether each block of a row is multiplied by the signs, and then by Sylvester's Hadamard
    matrix of ones and minus ones, before it is quantised. That spreads an outlier out."""
    groups: int = 1
    """Of 4-bit codes. With two, the first four of every eight columns have the word's low half, and
    the others its high half: a float32's exponent, four bits of its fraction, and the zero."""

    @property
    def bits(self) -> int:
        """Of an element."""
        return 4 if self.dtype == torch.uint8 else 8 * self.dtype.itemsize

    @property
    def largest(self) -> float:
        """The largest stored value. Quantising saturates there."""
        if self.dtype.is_floating_point:
            return torch.finfo(self.dtype).max
        return 2 ** (self.bits - self.dtype.is_signed) - 1

    def row_bytes(self, size: int) -> int:
        """What a row of `size` elements takes."""
        return size * self.bits // 8 + SCALE_BYTES * self.scaled

    def width(self, size: int) -> int:
        """The last dimension of a tensor of rows of `size` elements."""
        return self.row_bytes(size) if self.scaled else size

    def size(self, width: int) -> int:
        """The inverse of `width`."""
        return (width - SCALE_BYTES) * 8 // self.bits if self.scaled else width


def rotation_block(size: int) -> int:
    """The largest power of two that divides a row."""
    return size & -size


FLOAT16 = CacheFormat("float16", torch.float16)
BFLOAT16 = CacheFormat("bfloat16", torch.bfloat16)
FLOAT32 = CacheFormat("float32", torch.float32)
FP8_E4M3 = CacheFormat("fp8_e4m3", torch.float8_e4m3fn, quantised=True)
FP8_E4M3_FNUZ = CacheFormat("fp8_e4m3_fnuz", torch.float8_e4m3fnuz, quantised=True)  # gfx942's
FP8_E5M2 = CacheFormat("fp8_e5m2", torch.float8_e5m2, quantised=True)

CACHE_FORMATS = {
    row.dtype: row for row in (FLOAT16, BFLOAT16, FLOAT32, FP8_E4M3, FP8_E4M3_FNUZ, FP8_E5M2)
}
"""Those that the dtype of k and v names."""

SCALED_INT8 = CacheFormat("scaled_int8", torch.int8, quantised=True, scaled=True)
SCALED_E4M3 = replace(FP8_E4M3, name="scaled_e4m3", scaled=True)
SCALED_E4M3_FNUZ = replace(FP8_E4M3_FNUZ, name="scaled_e4m3_fnuz", scaled=True)
ROTATED_INT8 = replace(SCALED_INT8, name="rotated_int8", rotated=True)
ROTATED_INT4 = replace(ROTATED_INT8, name="rotated_int4", dtype=torch.uint8)
PAIRED_INT4 = replace(ROTATED_INT4, name="paired_int4", groups=2)

KV_FORMATS = {
    "int_k8v4": (ROTATED_INT8, PAIRED_INT4),
    "int8_per_token_head": (SCALED_INT8, SCALED_INT8),
    "int4_per_token_head": (ROTATED_INT4, ROTATED_INT4),
    "fp8_per_token_head": (SCALED_E4M3, SCALED_E4M3),
    "fp8_fnuz_per_token_head": (SCALED_E4M3_FNUZ, SCALED_E4M3_FNUZ),
}
"""The compact caches: the formats of k and of v, by the name that `kv_format` takes."""

DS_MLA = "fp8_ds_mla"
LATENT_COLUMNS, ROPE_COLUMNS, GROUP_COLUMNS = 512, 64, 128
LATENT_SIZES = (LATENT_COLUMNS + ROPE_COLUMNS, LATENT_COLUMNS)  # of K's head and of V's
DS_MLA_BYTES = LATENT_COLUMNS + LATENT_COLUMNS // GROUP_COLUMNS * SCALE_BYTES + 2 * ROPE_COLUMNS
SMALLEST_GROUP_SCALE = 1e-4  # as in vLLM


@dataclass(frozen=True)
class LatentFormat(CacheFormat):
    """DeepSeek-V3.2's row: 512 e4m3 codes, a float32 scale for each 128 of them, and 64 bfloat16.

    k and v are the same bytes, of which v leaves out the last 64 columns.
    """

    columns: int = LATENT_COLUMNS

    def row_bytes(self, size: int) -> int:
        return DS_MLA_BYTES if size > LATENT_COLUMNS else 0

    def width(self, size: int) -> int:
        return DS_MLA_BYTES

    def size(self, width: int) -> int:
        return self.columns


_DS_MLA_VALUES = LatentFormat(DS_MLA, torch.float8_e4m3fn, quantised=True)
_NAMED_FORMATS = {
    **KV_FORMATS,
    DS_MLA: (replace(_DS_MLA_VALUES, columns=LATENT_COLUMNS + ROPE_COLUMNS), _DS_MLA_VALUES),
}


def formats_of(kv_dtype: torch.dtype, kv_format: str | None) -> tuple[CacheFormat, CacheFormat]:
    """Of k and of v."""
    if kv_format is None:
        return CACHE_FORMATS[kv_dtype], CACHE_FORMATS[kv_dtype]
    if not isinstance(kv_format, str) or kv_format not in _NAMED_FORMATS:
        raise ValueError(
            f"kv_format is {kv_format!r}; choose from {', '.join(_NAMED_FORMATS)}, or leave it "
            "out for a cache that its dtype describes"
        )
    return _NAMED_FORMATS[kv_format]


def head_sizes(k: torch.Tensor, v: torch.Tensor, kv_format: str | None) -> tuple[int, int]:
    """The elements in a row of k, and of v."""
    if kv_format is None:
        return k.shape[-1], v.shape[-1]
    keys, values = formats_of(k.dtype, kv_format)
    return keys.size(k.shape[-1]), values.size(v.shape[-1])
