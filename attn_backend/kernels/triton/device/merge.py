"""The split-KV merge: combine each split tile's partial results, in the order of their keys.

The grid has blocks for every slot, and those of a tile's slots divide its rows among themselves. So
a tile with many splits, which has the most to read, gets the most blocks.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.softmax import NO_WEIGHT, begin, finish, softmax_step
from attn_backend.kernels.triton.device.work import (
    load_request,
    load_split_tile,
    name_rows,
    partial_row,
)
from attn_backend.kernels.triton.records import Geometry, Results, Softmax, WorkList


@triton.jit
def merge(
    results: Results, geometry: Geometry, work: WorkList, partials: Softmax, variant: tl.constexpr
) -> None:
    slot = tl.program_id(0) // geometry.kv_heads
    kv_head = tl.program_id(0) % geometry.kv_heads
    if slot >= tl.load(work.counts + 1):
        return
    tile = load_split_tile(work, slot)
    request = load_request(work, tile.request)
    owned_rows = tl.minimum(request.rows * geometry.group_size - tile.first_row, variant.tile_rows)
    block = (slot - tile.first_slot) * tl.num_programs(1) + tl.program_id(1)
    blocks = tile.splits * tl.num_programs(1)

    for first in range(block * variant.rows, owned_rows, blocks * variant.rows):
        row = first + tl.arange(0, variant.rows)
        rows = name_rows(tile.request, request, geometry, kv_head, tile.first_row + row)
        row_max, row_sum, output = begin(variant.rows, variant.value_columns)
        for first_part in range(0, tile.splits, variant.splits):
            part = first_part + tl.arange(0, variant.splits)[None, :]
            live = rows.owned[:, None] & (part < tile.splits)
            slots = tile.first_slot + part
            index = partial_row(geometry, slots, kv_head, row[:, None], variant.tile_rows)
            columns = tl.arange(0, variant.value_columns)[None, None, :]
            addresses = partials.output + index[:, :, None] * variant.value_columns + columns
            maxima = tl.load(partials.row_max + index, mask=live, other=NO_WEIGHT)
            sums = tl.load(partials.row_sum + index, mask=live, other=0.0)
            outputs = tl.load(addresses, mask=live[:, :, None], other=0.0)

            row_max, decay, weights = softmax_step(row_max, maxima, 1.0, 0)
            row_sum = row_sum * decay + tl.sum(weights * sums, 1)
            output = output * decay[:, None] + tl.sum(weights[:, :, None] * outputs, 1)
        finish(Softmax(row_max, row_sum, output), rows, results, variant.value_size)
