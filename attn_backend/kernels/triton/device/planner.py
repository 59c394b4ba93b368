"""Turn a batch's lengths into a work list, in one block.

All tiles of a request get the same number of splits: its keys over an even share of the batch's,
rounded down. So the splits of all split tiles together never outnumber the slots.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import present
from attn_backend.kernels.triton.device.work import count_tiles, store_requests
from attn_backend.kernels.triton.records import Geometry, Lengths, Request, Splitting, WorkList

_REQUESTS = tl.constexpr(128)
_ENTRIES = tl.constexpr(16)


@triton.jit
def plan(lengths: Lengths, geometry: Geometry, splitting: Splitting, work: WorkList) -> None:
    total = tl.zeros([], tl.int64)
    for first in range(0, lengths.requests, _REQUESTS):
        _, rows, _, _, keys = read_request(lengths, first + tl.arange(0, _REQUESTS))
        tiles = count_tiles(rows, geometry, splitting.tile_rows)
        total += tl.sum(tiles.to(tl.int64) * tl.minimum(keys, splitting.tile_span))
    share = tl.maximum(tl.cdiv(total, splitting.slots), splitting.least_keys)
    share = tl.minimum(share, 2**31 - 1).to(tl.int32)

    item_count = 0
    slot_count = 0
    for first in range(0, lengths.requests, _REQUESTS):
        number = first + tl.arange(0, _REQUESTS)
        first_row, rows, queries, first_key, keys = read_request(lengths, number)
        splits = tl.minimum(keys, splitting.tile_span) // share
        splits = tl.maximum(tl.minimum(splits, splitting.most_splits), 1)
        items = count_tiles(rows, geometry, splitting.tile_rows) * splits
        slots = tl.where(splits > 1, items, 0)
        first_item = item_count + tl.cumsum(items) - items
        first_slot = slot_count + tl.cumsum(slots) - slots
        requests = Request(
            first_row, rows, queries, first_key, keys, splits, first_item, first_slot
        )
        store_requests(work, number, requests, number < lengths.requests)
        _claim(work.item_owners, number, first_item, items, splitting.items)
        _claim(work.slot_owners, number, first_slot, slots, splitting.slots)
        item_count += tl.sum(items)
        slot_count += tl.sum(slots)
    tl.store(work.counts, tl.minimum(item_count, splitting.items))
    tl.store(work.counts + 1, slot_count)


@triton.jit
def read_request(lengths: Lengths, number: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first five fields of `Request`. A length is cut to what its storage holds."""
    live = number < lengths.requests
    first_row = _entry(lengths.cu_seqlens_q, number, live, 0)
    rows = _entry(lengths.cu_seqlens_q, number + 1, live, lengths.padded_queries) - first_row
    rows = tl.where(live, tl.maximum(rows, 0), 0)
    queries = tl.minimum(_entry(lengths.seqused_q, number, live, rows), rows)
    first_key = _entry(lengths.cu_seqlens_k, number, live, 0)
    room = _entry(lengths.cu_seqlens_k, number + 1, live, lengths.key_room) - first_key
    end = tl.minimum(_entry(lengths.seqused_k, number, live, room), room)
    padding = tl.maximum(_entry(lengths.leftpad_k, number, live, 0), 0)
    return first_row, rows, queries, first_key + padding, tl.maximum(end - padding, 0)


@triton.jit
def _entry(array: tl.tensor, index: tl.tensor, live: tl.tensor, default: tl.tensor) -> tl.tensor:
    return tl.load(array + index, mask=live & present(array), other=default)


@triton.jit
def _claim(
    owners: tl.tensor, number: tl.tensor, first: tl.tensor, count: tl.tensor, room: tl.tensor
) -> None:
    """Write each request's number into its `count` entries from `first` on."""
    count = tl.minimum(count, room - first)
    for start in range(0, tl.max(count), _ENTRIES):
        step = start + tl.arange(0, _ENTRIES)[None, :]
        tl.store(owners + first[:, None] + step, number[:, None], mask=step < count[:, None])
