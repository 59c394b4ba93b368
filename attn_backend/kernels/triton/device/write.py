"""Store new tokens in a paged cache. A block takes some heads of one token."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_factor, load_rows, locate
from attn_backend.kernels.triton.records import Store


@triton.jit
def write(
    keys: Store,
    values: Store,
    slots: tl.tensor,
    cache_slots: tl.tensor,
    page_size: tl.tensor,
    kv_heads: tl.tensor,
    head_size: tl.constexpr,
    value_size: tl.constexpr,
    block_heads: tl.constexpr,
    block_columns: tl.constexpr,
    key_format: tl.constexpr,
    value_format: tl.constexpr,
) -> None:
    slot = tl.load(slots + tl.program_id(0))
    if (slot < 0) | (slot >= cache_slots):
        return
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)
    columns = tl.arange(0, block_columns)
    _move(keys, slot, page_size, head, kv_heads, columns, head_size, key_format)
    _move(values, slot, page_size, head, kv_heads, columns, value_size, value_format)


@triton.jit
def _move(
    store: Store,
    slot: tl.tensor,
    page_size: tl.tensor,
    head: tl.tensor,
    kv_heads: tl.tensor,
    columns: tl.tensor,
    size: tl.constexpr,
    cache_format: tl.constexpr,
) -> None:
    live = head < kv_heads
    rows = load_rows(locate(store.new, 0, tl.program_id(0), head), live, columns, size)
    descale = load_factor(store.descale, 0, tl.minimum(head, kv_heads - 1))
    cache_rows = locate(store.cache, slot // page_size, slot % page_size, head)
    cache_format.store(cache_rows, live, rows, descale, size, cache_format)
