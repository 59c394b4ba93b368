"""What each kernel is compiled for. Lengths, strides, scales and windows are not here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
import triton.language as tl

from attn_backend.checks import ALIGNMENT
from attn_backend.kernels.triton.device.attend import attend, attend_sharing
from attn_backend.kernels.triton.device.merge import merge, merge_sharing
from attn_backend.kernels.triton.device.planner import plan
from attn_backend.kernels.triton.device.sharing_planner import plan_sharing
from attn_backend.kernels.triton.device.softmax import weight_exponent
from attn_backend.kernels.triton.device.write import write
from attn_backend.kernels.triton.kv import finder_for, format_for
from attn_backend.kernels.triton.kv.fp8 import for_fp8_product
from attn_backend.kernels.triton.kv.paged import Paging
from attn_backend.kernels.triton.kv.policies import Format
from attn_backend.kernels.triton.kv.unquantised import FLOAT_TYPES
from attn_backend.kernels.triton.launch import Source
from attn_backend.kernels.triton.products import multiplies_in_fp8
from attn_backend.kernels.triton.records import (
    Geometry,
    Lengths,
    Logits,
    Results,
    SharedWork,
    Sharing,
    Softmax,
    Splitting,
    Store,
    Tokens,
    WorkList,
)
from attn_backend.kernels.triton.tuning import Tiling, power_of_two, product_dtype
from attn_backend.kv import CACHE_FORMATS, DS_MLA, SCALE_BYTES, formats_of
from attn_backend.spec import Card, Problem

MERGE_ROWS = 4
WRITE_ELEMENTS = 1024

_PARTIALS = Softmax(output=f"*fp32:{ALIGNMENT}")

PLANNER = Source(plan, (Lengths(), Geometry(), Splitting(), WorkList()))
SHARING_PLANNER = Source(
    plan_sharing, (*PLANNER.records, Paging(), Sharing(), SharedWork()), warps=8
)


@dataclass(frozen=True, kw_only=True)
class _Finishing:
    """What a kernel that stores finished rows is compiled for."""

    value_size: int
    value_columns: int
    out_format: Format

    @property
    def cache_key(self) -> str:
        return f"{self}-{self.out_format.cache_key}"


@dataclass(frozen=True, kw_only=True)
class _Attention(_Finishing):
    rows: int
    gathered_rows: int
    keys: int
    head_size: int
    head_columns: int
    product: tl.dtype
    weight_exponent: int
    softcap: bool
    alibi: bool
    q_format: Format
    key_format: Format
    value_format: Format

    @property
    def cache_key(self) -> str:
        formats = (self.out_format, self.q_format, self.key_format, self.value_format)
        return "-".join([str(self), *(each.cache_key for each in formats)])


@dataclass(frozen=True, kw_only=True)
class _Merge(_Finishing):
    tile_rows: int
    rows: int
    splits: int


def attention_source(card: Card, problem: Problem, tiling: Tiling) -> Source:
    q = tokens_signature(problem.q_dtype, problem.aligned)
    # Latent rows that are aligned are addressed as their codes are.
    in_rows = problem.kv_format == DS_MLA and problem.aligned
    kv = tokens_signature(
        problem.key_format.dtype if in_rows else problem.kv_dtype, problem.aligned
    )
    results = Results(tokens_signature(problem.out_dtype, problem.aligned))
    product = product_dtype(card, problem)
    q_format = format_for(CACHE_FORMATS[problem.q_dtype], card)
    key_format = format_for(problem.key_format, card)
    if multiplies_in_fp8(card, problem):
        q_format = key_format = for_fp8_product(key_format)
    variant = _Attention(
        rows=tiling.rows,
        gathered_rows=tiling.gathered_rows,
        keys=tiling.keys,
        head_size=problem.head_size,
        head_columns=tiling.head_columns,
        value_size=problem.value_size,
        value_columns=tiling.value_columns,
        out_format=format_for(CACHE_FORMATS[problem.out_dtype]),
        product=FLOAT_TYPES[product],
        weight_exponent=weight_exponent(product),
        softcap=problem.softcap > 0,
        alibi=problem.alibi,
        q_format=q_format,
        key_format=key_format,
        value_format=format_for(problem.value_format, card),
    )
    finder = finder_for(problem.key_source)
    constants = (variant, finder)
    records = (q, kv, kv, finder.signature, Logits(), results, Geometry(), WorkList(), _PARTIALS)
    options = (constants, tiling.warps, tiling.stages, tiling.registers)
    if tiling.gathered_rows:
        return Source(attend_sharing, (*records, Sharing(), SharedWork()), *options)
    return Source(attend, records, *options)


def merge_source(problem: Problem, tiling: Tiling) -> Source:
    results = Results(tokens_signature(problem.out_dtype, problem.aligned))
    variant = _Merge(
        tile_rows=tiling.rows,
        rows=MERGE_ROWS,
        splits=min(1024 // tiling.value_columns, 16),
        value_size=problem.value_size,
        value_columns=tiling.value_columns,
        out_format=format_for(CACHE_FORMATS[problem.out_dtype]),
    )
    records = (results, Geometry(), WorkList(), _PARTIALS)
    if tiling.gathered_rows:
        return Source(merge_sharing, (*records, Sharing(), SharedWork()), (variant,))
    return Source(merge, records, (variant,))


def write_heads(head_size: int, value_size: int) -> int:
    """How many heads of a token one block stores."""
    return WRITE_ELEMENTS // power_of_two(max(head_size, value_size))


@cache
def write_source(
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    head_size: int,
    value_size: int,
    aligned: bool,
    kv_format: str | None = None,
) -> Source:
    store = Store(tokens_signature(dtype, aligned), tokens_signature(cache_dtype, aligned))
    heads = write_heads(head_size, value_size)
    formats = map(format_for, formats_of(cache_dtype, kv_format))
    constants = (head_size, value_size, heads, WRITE_ELEMENTS // heads, *formats)
    return Source(write, (store, store, "*i64", "i64", "i32", "i32"), constants)


@cache
def tokens_signature(dtype: torch.dtype, aligned: bool) -> Tokens:
    if dtype == torch.uint8:  # a compact cache
        return Tokens(f"*u8:{SCALE_BYTES}", *[f"i64:{SCALE_BYTES}"] * 3)
    pointer = f"*{format_for(CACHE_FORMATS[dtype]).element}"
    if not aligned:
        return Tokens(pointer)
    stride = f"i64:{ALIGNMENT // dtype.itemsize}"
    return Tokens(f"{pointer}:{ALIGNMENT}", stride, stride, stride)
