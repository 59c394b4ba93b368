"""Find a block's tile of queries or keys, and load it. Keys are contiguous and unquantised here."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.backward.records import Tensors
from attn_backend.kernels.triton.device.memory import load_rows, locate, present
from attn_backend.kernels.triton.device.planner import read_request
from attn_backend.kernels.triton.records import Lengths, Request


@triton.jit
def find_tile(
    lengths: Lengths, edges: tl.tensor, padded: tl.tensor, tile: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, Request, tl.tensor]:
    """The number and the lengths of the request that owns `tile`, and the tile's first token.

    Request n's tiles start at `n + tokens before it // size`. That leaves it enough of them and at
    most one too many, so a binary search finds the owner and no plan is needed.
    """
    low, high = tl.zeros_like(lengths.requests), lengths.requests
    while high - low > 1:
        middle = (low + high) // 2
        reached = first_tile(edges, padded, middle, size) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    found = read_request(lengths, low)
    own = tile - first_tile(edges, padded, low, size)
    rows, keys = tl.where(own < 0, 0, found.rows), tl.where(own < 0, 0, found.keys)
    request = Request(found.first_row, rows, found.queries, found.first_key, keys)
    return low, request, tl.maximum(own, 0) * size


@triton.jit
def first_tile(
    edges: tl.tensor, padded: tl.tensor, number: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    return number + tl.load(edges + number, mask=present(edges), other=number * padded) // size


@triton.jit
def union(start: tl.tensor, stop: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the ranges that are not empty. None reaches past `end`."""
    return tl.min(tl.where(stop > start, start, end)), tl.max(tl.where(stop > start, stop, 0))


@triton.jit
def load_queries(
    tensors: Tensors,
    number: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rows of q and of d_out."""
    query = _load_heads(locate(tensors.q, number, row, head), live, variant)
    return query, load_values(locate(tensors.d_out, number, row, head), live, variant)


@triton.jit
def load_keys(
    tensors: Tensors,
    number: tl.tensor,
    row: tl.tensor,
    kv_head: tl.tensor,
    live: tl.tensor,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rows of k and of v."""
    keys = _load_heads(locate(tensors.k, number, row, kv_head), live, variant)
    return keys, load_values(locate(tensors.v, number, row, kv_head), live, variant)


@triton.jit
def _load_heads(rows: tl.tensor, live: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, variant.head_columns)
    return load_rows(rows, live, columns, variant.head_size).to(variant.product)


@triton.jit
def load_values(rows: tl.tensor, live: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, variant.value_columns)
    return load_rows(rows, live, columns, variant.value_size).to(variant.product)
