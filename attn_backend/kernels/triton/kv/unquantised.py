"""Rows of float16, bfloat16 or float32, stored as they come."""

import torch
import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_rows, store_rows
from attn_backend.kernels.triton.kv.policies import Format
from attn_backend.kv import CacheFormat
from attn_backend.spec import Card

FLOAT_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def policy(cache_format: CacheFormat, card: Card | None) -> Format:
    return Format(element=str(FLOAT_TYPES[cache_format.dtype]), load=_load, store=_store)


@triton.jit
def _load(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    size: tl.constexpr,
    _: tl.constexpr,
) -> tl.tensor:
    return load_rows(rows, live, first + tl.arange(0, count), size)


@triton.jit
def _store(
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    descale: tl.tensor,
    size: tl.constexpr,
    _: tl.constexpr,
) -> None:
    store_rows(rows, live, values, size)
