"""Merge the partial results of split tiles, in the order of their keys.

A tile's rows are dealt out among the blocks of its slots, so many splits bring many blocks.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.softmax import NO_WEIGHT, begin, finish, weigh
from attn_backend.kernels.triton.device.work import load_request, name_rows, partial_row, place_item
from attn_backend.kernels.triton.records import Geometry, Results, Softmax, WorkList


@triton.jit
def merge(
    results: Results, geometry: Geometry, work: WorkList, partials: Softmax, variant: tl.constexpr
) -> None:
    slot = tl.program_id(0) // geometry.kv_heads
    kv_head = tl.program_id(0) % geometry.kv_heads
    if slot >= tl.load(work.counts + 1):
        return
    number = tl.load(work.slot_owners + slot)
    request = load_request(work, number)
    first_row, split = place_item(request, geometry, slot - request.first_slot, variant.tile_rows)
    owned_rows = tl.minimum(request.rows * geometry.group_size - first_row, variant.tile_rows)
    block = split * tl.num_programs(1) + tl.program_id(1)
    blocks = request.splits * tl.num_programs(1)

    for first in range(block * variant.rows, owned_rows, blocks * variant.rows):
        row = first + tl.arange(0, variant.rows)
        rows = name_rows(number, request, geometry, kv_head, first_row + row)
        row_max, row_sum, output = begin(variant.rows, variant.value_columns)
        for first_part in range(0, request.splits, variant.splits):
            part = first_part + tl.arange(0, variant.splits)[None, :]
            live = rows.owned[:, None] & (part < request.splits)
            slots = slot - split + part
            index = partial_row(geometry, slots, kv_head, row[:, None], variant.tile_rows)
            columns = tl.arange(0, variant.value_columns)[None, None, :]
            addresses = partials.output + index[:, :, None] * variant.value_columns + columns
            maxima = tl.load(partials.row_max + index, mask=live, other=NO_WEIGHT)
            sums = tl.load(partials.row_sum + index, mask=live, other=0.0)
            outputs = tl.load(addresses, mask=live[:, :, None], other=0.0)

            row_max, decay, weights = weigh(row_max, maxima)
            row_sum = row_sum * decay + tl.sum(weights * sums, 1)
            output = output * decay[:, None] + tl.sum(weights[:, :, None] * outputs, 1)
        finish(Softmax(row_max, row_sum, output), rows, results, variant.value_size)
