"""The attention kernel. Blocks stride over the work list's tiles, each once for every KV head.

Every step masks. That gives one loop for all windows, and the same arithmetic for a row wherever it
falls in a tile.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.logits import load_scale, score_unit, to_scores
from attn_backend.kernels.triton.device.mask import diagonal, visible, within
from attn_backend.kernels.triton.device.memory import load_factor, locate, store_rows
from attn_backend.kernels.triton.device.softmax import (
    NO_WEIGHT,
    begin,
    finish,
    largest_logit,
    softmax_step,
)
from attn_backend.kernels.triton.device.work import (
    NO_SLOT,
    load_request,
    load_work_tile,
    name_rows,
    partial_row,
)
from attn_backend.kernels.triton.records import Geometry, Logits, Results, Softmax, Tokens, WorkList

_EXTRA_COLUMNS = tl.constexpr(64)


@triton.jit
def attend(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    finder_arguments: tl.tuple,
    scoring: Logits,
    results: Results,
    geometry: Geometry,
    work: WorkList,
    partials: Softmax,
    variant: tl.constexpr,
    finder: tl.constexpr,
    q_format: tl.constexpr,
    kv_format: tl.constexpr,
) -> None:
    count = tl.load(work.counts) * geometry.kv_heads
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        kv_head = index % geometry.kv_heads
        tile = load_work_tile(work, index // geometry.kv_heads)
        request = load_request(work, tile.request)
        first_stored = load_request(work, tile.key_request).first_key
        row = tl.arange(0, variant.rows)
        rows = name_rows(tile.request, request, geometry, kv_head, tile.first_row + row)

        token = rows.token - request.first_row
        start, stop = visible(request, geometry, token)
        start, stop = tl.maximum(start, tile.first_key), tl.minimum(stop, tile.end_key)

        q_rows = locate(q, tile.request, rows.token, rows.head)
        head_columns = tl.arange(0, variant.head_columns)
        query = _operand(q_rows, rows.owned, head_columns, variant.head_size, q_format, variant)
        scale = load_scale(scoring, tile.request, kv_head)
        unit = score_unit(scale, scoring.softcap, variant)
        slope = load_factor(scoring.alibi_slopes, tile.request, rows.head)[:, None]

        row_max, row_sum, output = begin(variant.rows, variant.value_columns)
        origin = tile.first_key - tile.first_key % geometry.key_alignment
        for first_key in range(origin, tile.end_key, variant.keys):
            key = first_key + tl.arange(0, variant.keys)
            # The other keys may hold NaN, or lie on no page.
            live = (key >= tile.first_key) & (key < tile.end_key)
            outer, place = finder.find(finder_arguments, tile.key_request, first_stored + key, live)

            k_rows = locate(k, outer, place, kv_head)
            keys = _operand(k_rows, live, head_columns, variant.head_size, kv_format, variant)
            products = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if variant.head_size > variant.head_columns:
                products = _add_extra_columns(
                    products, q_rows, rows.owned, k_rows, live, q_format, kv_format, variant
                )

            distance = diagonal(request, token)[:, None] - key[None, :]
            scores, _ = to_scores(products, scale, scoring.softcap, slope, distance, variant)
            scores = tl.where(within(key, start, stop), scores, NO_WEIGHT)
            row_max, decay, weights = softmax_step(row_max, scores, unit, variant.weight_exponent)

            v_rows = locate(v, outer, place, kv_head)
            value_columns = tl.arange(0, variant.value_columns)
            values = _operand(v_rows, live, value_columns, variant.value_size, kv_format, variant)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            output *= decay[:, None]
            output = tl.dot(weights.to(values.dtype), values, output, input_precision="ieee")

        row_max = largest_logit(row_max, row_sum, unit)
        if variant.weight_exponent:
            row_sum *= 0.5**variant.weight_exponent
            output *= 0.5**variant.weight_exponent
        if tile.slot == NO_SLOT:
            finish(Softmax(row_max, row_sum, output), rows, results, variant.value_size)
        else:
            partial = partial_row(geometry, tile.slot, kv_head, row, variant.rows)
            tl.store(partials.row_max + partial, row_max, mask=rows.owned)
            tl.store(partials.row_sum + partial, row_sum, mask=rows.owned)
            partial_output = partials.output + partial * variant.value_columns
            store_rows(partial_output, rows.owned, output, variant.value_columns)


@triton.jit
def _operand(
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    size: tl.constexpr,
    stored_as: tl.constexpr,
    variant: tl.constexpr,
) -> tl.tensor:
    """[rows, columns] of q, k or v, in the type that the products multiply."""
    return stored_as.load(rows, live, columns, size, stored_as).to(variant.product)


@triton.jit
def _add_extra_columns(
    products: tl.tensor,
    q_rows: tl.tensor,
    owned: tl.tensor,
    k_rows: tl.tensor,
    live: tl.tensor,
    q_format: tl.constexpr,
    kv_format: tl.constexpr,
    variant: tl.constexpr,
) -> tl.tensor:
    """The part of q·k that lies beyond the columns of q that stay on the chip."""
    for first in range(variant.head_columns, variant.head_size, _EXTRA_COLUMNS):
        columns = first + tl.arange(0, _EXTRA_COLUMNS)
        query = _operand(q_rows, owned, columns, variant.head_size, q_format, variant)
        keys = _operand(k_rows, live, columns, variant.head_size, kv_format, variant)
        products = tl.dot(query, tl.trans(keys), products, input_precision="ieee")
    return products
