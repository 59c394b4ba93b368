"""Launch the rotary embedding that overlaps with attention's start, `csrc/kernels/rope.cu`."""

from __future__ import annotations

import threading
from functools import lru_cache

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.source import Source, config_header
from attn_backend.jit.structs import Layout, layout
from attn_backend.kernels.cuda.variant import TYPES, Target

HEAD_STEP = 16
"""Heads are multiples of this."""
_MOST_THREADS = 512


def source(isa: int, dtype: torch.dtype, table_dtype: torch.dtype, head_size: int) -> Source:
    types = {"source": TYPES[dtype], "table": TYPES[table_dtype]}
    return Source("rope", config_header(isa=isa, head_size=int(head_size), **types))


def rotate(
    target: Target, positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, table: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """q and k are [tokens, heads * head size], in rows on 16-byte boundaries. `positions` is int64.

    A row of `table` has a position's cosines and then its sines.
    """
    rows, head_size = table.shape
    q_heads, kv_heads = q.shape[1] // head_size, k.shape[1] // head_size
    new_q, new_k = q.new_empty(q.shape), k.new_empty(k.shape)
    arguments = {
        "positions": positions.data_ptr(),
        "table": table.data_ptr(),
        "q": q.data_ptr(),
        "k": k.data_ptr(),
        "new_q": new_q.data_ptr(),
        "new_k": new_k.data_ptr(),
        "q_stride": q.stride(0) * q.itemsize,
        "k_stride": k.stride(0) * k.itemsize,
        "table_rows": rows,
        "q_heads": q_heads,
        "kv_heads": kv_heads,
    }
    settings = (q.dtype, table.dtype, head_size, q_heads + kv_heads)
    kernel = _load(target, *settings, q.get_device(), threading.get_ident())
    if tokens := q.shape[0]:
        kernel.launch(tokens, _parameters().pack(arguments), early=target.starts_early)
    return new_q, new_k


def _parameters() -> Layout:
    return layout("kernels/rope.cu", "RopeParams")


@lru_cache(maxsize=256)
def _load(
    target: Target,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    head_size: int,
    heads: int,
    device: int,
    thread: int,
) -> Kernel:
    head_threads = head_size // HEAD_STEP
    return Kernel(
        source(target.isa, dtype, table_dtype, head_size),
        target.arch,
        device,
        threads=head_threads * min(heads, _MOST_THREADS // head_threads),
        parameter_sizes=[_parameters().size],
    )
