"""Turn a batch's lengths into a work list for split-KV attention, in one block.

The batch's keys, over the slots, give the target size of a KV split. All tiles of a request get the
same number of splits: its keys over that size, rounded down. So the splits of all split tiles
together never outnumber the slots.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.mask import visible_to_tile
from attn_backend.kernels.triton.device.memory import present
from attn_backend.kernels.triton.device.work import (
    NO_SLOT,
    load_allotment,
    load_request,
    split_range,
    store_records,
)
from attn_backend.kernels.triton.records import (
    Allotment,
    Geometry,
    Lengths,
    Request,
    SplitTile,
    Splitting,
    WorkList,
    WorkTile,
)

# How many of each the block takes at a time.
_REQUESTS = tl.constexpr(128)
_OWNED_TILES = tl.constexpr(16)
_WORK_TILES = tl.constexpr(512)


@triton.jit
def plan(lengths: Lengths, geometry: Geometry, splitting: Splitting, work: WorkList) -> None:
    split_keys = target_split_keys(lengths, geometry, splitting, tl.zeros([], tl.int64))
    write_work_list(lengths, geometry, splitting, work, split_keys)


@triton.jit
def write_work_list(
    lengths: Lengths,
    geometry: Geometry,
    splitting: Splitting,
    work: WorkList,
    split_keys: tl.tensor,
) -> None:
    count = _allot(lengths, geometry, splitting, work, split_keys)
    tl.debug_barrier()  # Each work tile reads what another thread wrote for its request.
    slots = 0
    for first in range(0, count, _WORK_TILES):
        index = first + tl.arange(0, _WORK_TILES)
        slot = _write_tiles(geometry, splitting, work, tl.minimum(index, count - 1), index < count)
        slots = tl.maximum(slots, tl.max(slot) + 1)
    tl.store(work.counts, count)
    tl.store(work.counts + 1, slots)


@triton.jit
def target_split_keys(
    lengths: Lengths, geometry: Geometry, splitting: Splitting, other_keys: tl.tensor
) -> tl.tensor:
    """`other_keys` is the work that the card has beside these requests'."""
    total = other_keys
    for first in range(0, lengths.requests, _REQUESTS):
        request = read_request(lengths, first + tl.arange(0, _REQUESTS))
        tiles = _count_tiles(request, geometry, splitting)
        total += tl.sum(tiles.to(tl.int64) * tl.minimum(request.keys, splitting.tile_span))
    keys = tl.maximum(tl.cdiv(total, splitting.slots), splitting.least_keys)
    return tl.minimum(keys, 2**31 - 1).to(tl.int32)


@triton.jit
def _allot(
    lengths: Lengths,
    geometry: Geometry,
    splitting: Splitting,
    work: WorkList,
    split_keys: tl.tensor,
) -> tl.tensor:
    """Give each request its work tiles and slots, and return the number of work tiles."""
    tile_count = 0
    slot_count = 0
    for first in range(0, lengths.requests, _REQUESTS):
        number = first + tl.arange(0, _REQUESTS)
        request = read_request(lengths, number)
        splits = count_splits(tl.minimum(request.keys, splitting.tile_span), split_keys, splitting)
        tiles = _count_tiles(request, geometry, splitting) * splits
        slots = tl.where(splits > 1, tiles, 0)
        first_tile = tile_count + tl.cumsum(tiles) - tiles
        allotment = Allotment(splits, first_tile, slot_count + tl.cumsum(slots) - slots)
        store_records(work.requests, number, request, number < lengths.requests)
        store_records(work.allotments, number, allotment, number < lengths.requests)

        fitting = tl.minimum(tiles, splitting.work_tiles - first_tile)
        claim_work_tiles(work.owners, number, first_tile, fitting)
        tile_count += tl.sum(tiles)
        slot_count += tl.sum(slots)
    return tl.minimum(tile_count, splitting.work_tiles)


@triton.jit
def count_splits(keys: tl.tensor, split_keys: tl.tensor, splitting: Splitting) -> tl.tensor:
    return tl.maximum(tl.minimum(keys // split_keys, splitting.most_splits), 1)


@triton.jit
def claim_work_tiles(
    owners: tl.tensor, number: tl.tensor, first_tile: tl.tensor, tiles: tl.tensor
) -> None:
    """Write each `number` as the owner of its run of work tiles."""
    for start in range(0, tl.max(tiles), _OWNED_TILES):
        own = start + tl.arange(0, _OWNED_TILES)[None, :]
        tl.store(owners + first_tile[:, None] + own, number[:, None], mask=own < tiles[:, None])


@triton.jit
def _write_tiles(
    geometry: Geometry, splitting: Splitting, work: WorkList, index: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Describe these work tiles, and return their slots."""
    number = tl.load(work.owners + index)
    request, allotment = load_request(work, number), load_allotment(work.allotments, number)
    own = index - allotment.first_work_tile
    split = own % allotment.splits
    # A request's last rows come first, since under a causal mask they see the most keys.
    row_tile = _count_tiles(request, geometry, splitting) - 1 - own // allotment.splits
    first_row = row_tile * splitting.tile_rows

    start, stop = visible_to_tile(request, geometry, first_row, splitting.tile_rows)
    first_key, end_key = split_range(start, stop, split, allotment.splits, splitting.step_keys)
    slot = tl.where(allotment.splits > 1, allotment.first_slot + own, NO_SLOT)
    tile = WorkTile(number, first_row, number, first_key, end_key, slot)
    store_records(work.tiles, index, tile, live)
    split_tile = SplitTile(number, first_row, slot - split, allotment.splits)
    store_records(work.slots, slot, split_tile, live & (slot != NO_SLOT))
    return slot


@triton.jit
def _count_tiles(request: Request, geometry: Geometry, splitting: Splitting) -> tl.tensor:
    return tl.cdiv(request.rows * geometry.group_size, splitting.tile_rows)


@triton.jit
def read_request(lengths: Lengths, number: tl.tensor) -> Request:
    """A length is cut to what its storage holds."""
    live = number < lengths.requests
    first_row = _entry(lengths.cu_seqlens_q, number, live, 0)
    rows = _entry(lengths.cu_seqlens_q, number + 1, live, lengths.padded_queries) - first_row
    rows = tl.where(live, tl.maximum(rows, 0), 0)
    queries = tl.minimum(_entry(lengths.seqused_q, number, live, rows), rows)
    first_key = _entry(lengths.cu_seqlens_k, number, live, 0)
    room = _entry(lengths.cu_seqlens_k, number + 1, live, lengths.key_room) - first_key
    end = tl.minimum(_entry(lengths.seqused_k, number, live, room), room)
    padding = tl.maximum(_entry(lengths.leftpad_k, number, live, 0), 0)
    return Request(first_row, rows, queries, first_key + padding, tl.maximum(end - padding, 0))


@triton.jit
def _entry(array: tl.tensor, index: tl.tensor, live: tl.tensor, default: tl.tensor) -> tl.tensor:
    return tl.load(array + index, mask=live & present(array), other=default)
