"""The split-KV merge: combine each split tile's partial results, in the order of their keys.

The grid has blocks for every slot, and those of a tile's slots divide its rows among themselves. So
a tile with many splits, which has the most to read, gets the most blocks.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.softmax import NO_WEIGHT, begin, finish, softmax_step
from attn_backend.kernels.triton.device.work import (
    Rows,
    load_allotment,
    load_parts,
    load_request,
    load_split_tile,
    name_rows,
    partial_row,
)
from attn_backend.kernels.triton.records import (
    Geometry,
    Results,
    SharedWork,
    Sharing,
    Softmax,
    WorkList,
)


@triton.jit
def merge(
    results: Results, geometry: Geometry, work: WorkList, partials: Softmax, variant: tl.constexpr
) -> None:
    slot = tl.program_id(0) // geometry.kv_heads
    kv_head = tl.program_id(0) % geometry.kv_heads
    if slot >= tl.load(work.counts + 1):
        return
    _merge_slots(results, geometry, work, partials, slot, kv_head, variant)


@triton.jit
def merge_sharing(
    results: Results,
    geometry: Geometry,
    work: WorkList,
    partials: Softmax,
    sharing: Sharing,
    shared: SharedWork,
    variant: tl.constexpr,
) -> None:
    """A request that shares has parts in place of slots. Blocks stride over the rows of those."""
    slot = tl.program_id(0) // geometry.kv_heads
    if slot < tl.load(work.counts + 1):
        number = load_split_tile(work, slot).request
        if load_parts(shared, number).of_nodes == 0:
            kv_head = tl.program_id(0) % geometry.kv_heads
            _merge_slots(results, geometry, work, partials, slot, kv_head, variant)

    heads = tl.load(shared.counts + 1) * geometry.kv_heads
    count = heads * tl.cdiv(tl.load(shared.counts + 2), variant.rows)
    block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for index in range(block, count, tl.num_programs(0) * tl.num_programs(1)):
        head, first = index % heads, index // heads * variant.rows
        _merge_parts(results, geometry, work, partials, shared, head, first, variant)


@triton.jit
def _merge_slots(
    results: Results,
    geometry: Geometry,
    work: WorkList,
    partials: Softmax,
    slot: tl.tensor,
    kv_head: tl.tensor,
    variant: tl.constexpr,
) -> None:
    tile = load_split_tile(work, slot)
    request = load_request(work, tile.request)
    owned_rows = tl.minimum(request.rows * geometry.group_size - tile.first_row, variant.tile_rows)
    block = (slot - tile.first_slot) * tl.num_programs(1) + tl.program_id(1)
    blocks = tile.splits * tl.num_programs(1)

    for first in range(block * variant.rows, owned_rows, blocks * variant.rows):
        row = first + tl.arange(0, variant.rows)
        rows = name_rows(tile.request, request, geometry, kv_head, tile.first_row + row)
        softmax = _combine(
            partials, geometry, rows, row, tile.first_slot, tile.splits, variant.tile_rows, variant
        )
        finish(softmax, rows, results, variant)


@triton.jit
def _merge_parts(
    results: Results,
    geometry: Geometry,
    work: WorkList,
    partials: Softmax,
    shared: SharedWork,
    head: tl.tensor,
    first: tl.tensor,
    variant: tl.constexpr,
) -> None:
    """`head` counts through the KV heads of all requests."""
    number, kv_head = head // geometry.kv_heads, head % geometry.kv_heads
    parts, request = load_parts(shared, number), load_request(work, number)
    count = parts.of_nodes + load_allotment(work.allotments, number).splits
    if first < parts.rows:
        row = first + tl.arange(0, variant.rows)
        rows = name_rows(number, request, geometry, kv_head, row)
        softmax = _combine(
            partials, geometry, rows, parts.first_row + row, 0, count, parts.rows, variant
        )
        finish(softmax, rows, results, variant)


@triton.jit
def _combine(
    partials: Softmax,
    geometry: Geometry,
    rows: Rows,
    row: tl.tensor,
    first_slot: tl.tensor,
    count: tl.tensor,
    slot_rows: tl.tensor,
    variant: tl.constexpr,
) -> Softmax:
    row_max, row_sum, output = begin(variant.rows, variant.value_columns)
    for first_part in range(0, count, variant.splits):
        part = first_part + tl.arange(0, variant.splits)[None, :]
        live = rows.owned[:, None] & (part < count)
        index = partial_row(geometry, first_slot + part, rows.kv_head, row[:, None], slot_rows)
        columns = tl.arange(0, variant.value_columns)[None, None, :]
        addresses = partials.output + index[:, :, None] * variant.value_columns + columns
        maxima = tl.load(partials.row_max + index, mask=live, other=NO_WEIGHT)
        sums = tl.load(partials.row_sum + index, mask=live, other=0.0)
        outputs = tl.load(addresses, mask=live[:, :, None], other=0.0)

        row_max, decay, weights = softmax_step(row_max, maxima, 1.0, 0)
        row_sum = row_sum * decay + tl.sum(weights * sums, 1)
        output = output * decay[:, None] + tl.sum(weights[:, :, None] * outputs, 1)
    return Softmax(row_max, row_sum, output)
