"""The attention kernel. Each block takes every so many items of the work list, for one KV head.

Every step masks, and every key finds its own page. That gives one loop for all layouts, page sizes
and windows, and the same arithmetic for a row wherever it falls in a tile.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device import fp8
from attn_backend.kernels.triton.device.logits import load_scale, scale_and_cap
from attn_backend.kernels.triton.device.mask import diagonal, visible, visible_to_tile
from attn_backend.kernels.triton.device.memory import (
    find_pages,
    load_factor,
    load_rows,
    locate,
    store_rows,
)
from attn_backend.kernels.triton.device.softmax import LOG2_E, NO_WEIGHT, begin, finish, weigh
from attn_backend.kernels.triton.device.work import load_request, name_rows, partial_row, place_item
from attn_backend.kernels.triton.records import (
    Geometry,
    Logits,
    Paging,
    Results,
    Softmax,
    Tokens,
    WorkList,
)

_EXTRA_COLUMNS = tl.constexpr(64)


@triton.jit
def attend(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    paging: Paging,
    scoring: Logits,
    results: Results,
    geometry: Geometry,
    work: WorkList,
    partials: Softmax,
    variant: tl.constexpr,
) -> None:
    units = tl.load(work.counts) * geometry.kv_heads
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        kv_head = unit % geometry.kv_heads
        number = tl.load(work.item_owners + unit // geometry.kv_heads)
        request = load_request(work, number)
        item = unit // geometry.kv_heads - request.first_item
        first_row, split = place_item(request, geometry, item, variant.rows)
        row = tl.arange(0, variant.rows)
        rows = name_rows(number, request, geometry, kv_head, first_row + row)

        token = rows.token - request.first_row
        start, stop = visible(request, geometry, token)
        seen = tl.maximum(stop - start, 0).to(tl.uint32)
        lowest, highest = visible_to_tile(request, geometry, first_row, variant.rows)
        origin = lowest - lowest % geometry.key_alignment
        steps = tl.cdiv(tl.maximum(highest - origin, 0), variant.keys)
        split_keys = tl.cdiv(steps, request.splits) * variant.keys
        origin += split * split_keys

        q_rows = locate(q, number, rows.token, rows.head)
        head_columns = tl.arange(0, variant.head_columns)
        query = _operand(q_rows, rows.owned, head_columns, variant.head_size, variant)
        scale = load_scale(scoring, rows)
        if variant.alibi:
            slope = load_factor(scoring.alibi_slopes, number, rows.head) * LOG2_E

        row_max, row_sum, output = begin(variant.rows, variant.value_columns)
        for first_key in range(origin, tl.minimum(origin + split_keys, highest), variant.keys):
            key = first_key + tl.arange(0, variant.keys)
            live = (key >= lowest) & (key < highest)  # The rest may hold NaN, or lie on no page.
            page, place = find_pages(paging, number, request.first_key + key, live)

            k_rows = locate(k, page, place, kv_head)
            keys = _operand(k_rows, live, head_columns, variant.head_size, variant)
            products = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if variant.head_size > variant.head_columns:
                products = _add_extra_columns(products, q_rows, rows.owned, k_rows, live, variant)

            logits = scale_and_cap(products, scale, scoring.softcap, variant.softcap)
            if variant.alibi:
                logits -= slope[:, None] * tl.abs(diagonal(request, token)[:, None] - key[None, :])
            # Unsigned, a key before the start is out of range too.
            in_range = (key[None, :] - start[:, None]).to(tl.uint32) < seen[:, None]
            row_max, decay, weights = weigh(row_max, tl.where(in_range, logits, NO_WEIGHT))

            v_rows = locate(v, page, place, kv_head)
            value_columns = tl.arange(0, variant.value_columns)
            values = _operand(v_rows, live, value_columns, variant.value_size, variant)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            output *= decay[:, None]
            output = tl.dot(weights.to(values.dtype), values, output, input_precision="ieee")

        if request.splits == 1:
            finish(Softmax(row_max, row_sum, output), rows, results, variant.value_size)
        else:
            index = partial_row(geometry, request.first_slot + item, kv_head, row, variant.rows)
            tl.store(partials.row_max + index, row_max, mask=rows.owned)
            tl.store(partials.row_sum + index, row_sum, mask=rows.owned)
            partial = partials.output + index * variant.value_columns
            store_rows(partial, rows.owned, output, variant.value_columns)


@triton.jit
def _operand(
    rows: tl.tensor, live: tl.tensor, columns: tl.tensor, size: tl.constexpr, variant: tl.constexpr
) -> tl.tensor:
    """[rows, columns] of q, k or v, in the type that the products multiply."""
    values = load_rows(rows, live, columns, size)
    if values.dtype == tl.uint8:
        values = fp8.decode(values, variant.fnuz, variant.native_fp8)
    return values.to(variant.product)


@triton.jit
def _add_extra_columns(
    products: tl.tensor,
    q_rows: tl.tensor,
    owned: tl.tensor,
    k_rows: tl.tensor,
    live: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """The part of q·k that lies beyond the columns of q that stay on the chip."""
    for first in range(variant.head_columns, variant.head_size, _EXTRA_COLUMNS):
        columns = first + tl.arange(0, _EXTRA_COLUMNS)
        query = _operand(q_rows, owned, columns, variant.head_size, variant)
        keys = _operand(k_rows, live, columns, variant.head_size, variant)
        products = tl.dot(query, tl.trans(keys), products, input_precision="ieee")
    return products
