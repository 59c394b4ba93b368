"""Launch the rotary embedding that overlaps with attention's start, `csrc/kernels/rope.cu`."""

from __future__ import annotations

from functools import cache

import torch

from attn_backend.jit.source import Source, config_header
from attn_backend.jit.structs import layout
from attn_backend.kernels.cuda.loader import load
from attn_backend.kernels.cuda.variant import TYPES, Target

HEAD_STEP = 16
"""Heads are multiples of this."""
_MOST_THREADS = 512


@cache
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
    head_threads = head_size // HEAD_STEP
    threads = head_threads * min(q_heads + kv_heads, _MOST_THREADS // head_threads)
    configured = source(target.isa, q.dtype, table.dtype, head_size)
    parameters = layout(configured.file, "RopeParams")
    kernel = load(configured, parameters, target.arch, q.get_device(), threads=threads)
    if tokens := q.shape[0]:
        kernel.launch(tokens, parameters.pack(arguments), early=target.starts_early)
    return new_q, new_k
