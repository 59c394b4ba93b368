"""The attention kernel. Blocks stride over the work list's tiles, each once for every KV head.

Every step masks. That gives one loop for all windows, and the same arithmetic for a row wherever it
falls in a tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.logits import load_scale, score_unit, to_scores
from attn_backend.kernels.triton.device.mask import diagonal, visible, within
from attn_backend.kernels.triton.device.memory import load_factor, locate, store_rows
from attn_backend.kernels.triton.device.softmax import (
    NO_WEIGHT,
    across_keys,
    begin,
    finish,
    largest_logit,
    softmax_step,
)
from attn_backend.kernels.triton.device.work import (
    NO_SLOT,
    Rows,
    load_allotment,
    load_node,
    load_part_owner,
    load_parts,
    load_request,
    load_work_tile,
    name_rows,
    partial_row,
    split_range,
)
from attn_backend.kernels.triton.kv.rotation import load_rotated, rotate_back
from attn_backend.kernels.triton.records import (
    Geometry,
    Logits,
    Results,
    SharedWork,
    Sharing,
    Softmax,
    Tokens,
    WorkList,
)

_EXTRA_COLUMNS = tl.constexpr(64)


class _Call(NamedTuple):
    """What the main loop reads."""

    q: Tokens
    k: Tokens
    v: Tokens
    finder_arguments: Any
    scoring: Logits
    geometry: Geometry


class _Keys(NamedTuple):
    """The keys that a tile loads."""

    request: Any
    offset: Any  # where that request's key 0 is stored
    first: Any
    end: Any


class _Sight(NamedTuple):
    """For each row, the range of those keys that it sees, and the one that it is aligned with."""

    start: Any
    stop: Any
    diagonal: Any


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
) -> None:
    call = _Call(q, k, v, finder_arguments, scoring, geometry)
    first = tl.program_id(0)
    _own_tiles(call, first, results, work, partials, None, variant, finder)


@triton.jit
def attend_sharing(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    finder_arguments: tl.tuple,
    scoring: Logits,
    results: Results,
    geometry: Geometry,
    work: WorkList,
    partials: Softmax,
    sharing: Sharing,
    shared: SharedWork,
    variant: tl.constexpr,
    finder: tl.constexpr,
) -> None:
    """The gathered tiles of shared prefixes come first, and the stride runs on from them."""
    call = _Call(q, k, v, finder_arguments, scoring, geometry)
    count, blocks = tl.load(shared.counts) * geometry.kv_heads, tl.num_programs(0)
    for index in range(tl.program_id(0), count, blocks):
        _gathered_tile(call, index, work, partials, sharing, shared, variant, finder)
    first = (tl.program_id(0) + blocks - count % blocks) % blocks
    _own_tiles(call, first, results, work, partials, shared, variant, finder)


@triton.jit
def _own_tiles(
    call: _Call,
    first: tl.tensor,
    results: Results,
    work: WorkList,
    partials: Softmax,
    shared: SharedWork,
    variant: tl.constexpr,
    finder: tl.constexpr,
) -> None:
    """`shared` is None in a plan that does not share."""
    geometry = call.geometry
    count = tl.load(work.counts) * geometry.kv_heads
    for index in range(first, count, tl.num_programs(0)):
        kv_head = index % geometry.kv_heads
        tile = load_work_tile(work, index // geometry.kv_heads)
        request = load_request(work, tile.request)
        first_stored = load_request(work, tile.key_request).first_key
        row = tl.arange(0, variant.rows)
        rows = name_rows(tile.request, request, geometry, kv_head, tile.first_row + row)

        token = rows.token - request.first_row
        start, stop = visible(request, geometry, token)
        start, stop = tl.maximum(start, tile.first_key), tl.minimum(stop, tile.end_key)
        keys = _Keys(tile.key_request, first_stored, tile.first_key, tile.end_key)
        sight = _Sight(start, stop, diagonal(request, token))
        softmax = _attend_rows(call, rows, keys, sight, variant, finder)

        whole = tile.slot == NO_SLOT
        if shared is not None:
            parts = load_parts(shared, tile.request)
            whole &= parts.of_nodes == 0
        if whole:
            finish(softmax, rows, results, variant)
        else:
            partial = partial_row(geometry, tile.slot, kv_head, row, variant.rows)
            if shared is not None:
                # A request that shares has one tile of rows, so its work tiles are its splits.
                first_tile = load_allotment(work.allotments, tile.request).first_work_tile
                part = parts.of_nodes + index // geometry.kv_heads - first_tile
                in_part = parts.first_row + partial_row(geometry, part, kv_head, row, parts.rows)
                partial = tl.where(parts.of_nodes > 0, in_part, partial)
            _store_partial(partials, partial, rows.owned, softmax)


@triton.jit
def _gathered_tile(
    call: _Call,
    index: tl.tensor,
    work: WorkList,
    partials: Softmax,
    sharing: Sharing,
    shared: SharedWork,
    variant: tl.constexpr,
    finder: tl.constexpr,
) -> None:
    """Tokens of several requests, on one KV split of a node. All of them see all of its keys."""
    geometry = call.geometry
    work_tile, kv_head = index // geometry.kv_heads, index % geometry.kv_heads
    number = tl.load(shared.owners + work_tile)
    node, allotment = load_node(shared, number), load_allotment(shared.allotments, number)
    own = work_tile - allotment.first_work_tile
    split = own % allotment.splits
    first_token = own // allotment.splits * sharing.height
    tokens = tl.minimum(node.tokens - first_token, sharing.height)

    row = tl.arange(0, variant.gathered_rows)
    token = row // geometry.group_size
    owner = load_part_owner(shared, node.first_token + first_token + tl.minimum(token, tokens - 1))
    own_row = owner.token * geometry.group_size + row % geometry.group_size
    named = name_rows(owner.request, load_request(work, owner.request), geometry, kv_head, own_row)
    rows = Rows(owner.request, kv_head, named.token, named.head, token < tokens)

    first, end = split_range(node.first_key, node.end_key, split, allotment.splits, variant.keys)
    keys = _Keys(number // sharing.depth, 0, first, end)
    # Only ALiBi needs the diagonal, and it rules sharing out.
    zeros = tl.zeros_like(row)
    sight = _Sight(first + zeros, end + zeros, zeros)
    softmax = _attend_rows(call, rows, keys, sight, variant, finder)

    parts = load_parts(shared, owner.request)
    partial = partial_row(geometry, allotment.first_slot + split, kv_head, own_row, parts.rows)
    _store_partial(partials, parts.first_row + partial, rows.owned, softmax)


@triton.jit
def _attend_rows(
    call: _Call,
    rows: Rows,
    span: _Keys,
    sight: _Sight,
    variant: tl.constexpr,
    finder: tl.constexpr,
) -> Softmax:
    """The main loop."""
    scoring = call.scoring
    q_rows = locate(call.q, rows.request, rows.token, rows.head)
    query = _queries(q_rows, rows.owned, 0, variant.head_columns, variant)
    scale = load_scale(scoring, rows.request, rows.kv_head)
    unit = score_unit(scale, scoring.softcap, variant)
    scale = across_keys(scale)
    slope = load_factor(scoring.alibi_slopes, rows.request, rows.head)[:, None]

    row_max, row_sum, output = begin(query.shape[0], variant.value_columns)
    origin = span.first - span.first % call.geometry.key_alignment
    for first_key in range(origin, span.end, variant.keys):
        key = first_key + tl.arange(0, variant.keys)
        # The other keys may hold NaN, or lie on no page.
        live = (key >= span.first) & (key < span.end)
        outer, place, live = finder.find(
            call.finder_arguments, span.request, span.offset + key, live
        )

        k_rows = locate(call.k, outer, place, rows.kv_head)
        keys = _keys(k_rows, live, 0, variant.head_columns, variant)
        products = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if variant.head_size > variant.head_columns:
            products = _add_extra_columns(products, q_rows, rows.owned, k_rows, live, variant)

        distance = sight.diagonal[:, None] - key[None, :]
        scores, _ = to_scores(products, scale, scoring.softcap, slope, distance, variant)
        scores = tl.where(within(key, sight.start, sight.stop), scores, NO_WEIGHT)
        if finder.has_gaps:
            scores = tl.where(live[None, :], scores, NO_WEIGHT)
        row_max, decay, weights = softmax_step(row_max, scores, unit, variant.weight_exponent)

        v_rows = locate(call.v, outer, place, rows.kv_head)
        values = _values(v_rows, live, variant)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        output *= decay[:, None]
        output = tl.dot(weights.to(values.dtype), values, output, input_precision="ieee")

    if variant.value_format.rotated:
        output = rotate_back(output, variant.value_size)
    row_max = largest_logit(row_max, row_sum, unit)
    if variant.weight_exponent:
        row_sum *= 0.5**variant.weight_exponent
        output *= 0.5**variant.weight_exponent
    return Softmax(row_max, row_sum, output)


@triton.jit
def _store_partial(partials: Softmax, row: tl.tensor, owned: tl.tensor, softmax: Softmax) -> None:
    columns: tl.constexpr = softmax.output.shape[1]
    tl.store(partials.row_max + row, softmax.row_max, mask=owned)
    tl.store(partials.row_sum + row, softmax.row_sum, mask=owned)
    store_rows(partials.output + row * columns, owned, softmax.output, columns)


@triton.jit
def _queries(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, count: tl.constexpr, variant: tl.constexpr
) -> tl.tensor:
    """`count` columns, in the type that the first product multiplies."""
    stored_as: tl.constexpr = variant.q_format
    if variant.key_format.rotated:
        queries = load_rotated(rows, live, first, count, variant.head_size)
    else:
        queries = stored_as.load(rows, live, first, count, variant.head_size, stored_as)
    return _as_operand(queries, variant)


@triton.jit
def _keys(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, count: tl.constexpr, variant: tl.constexpr
) -> tl.tensor:
    stored_as: tl.constexpr = variant.key_format
    return _as_operand(
        stored_as.load(rows, live, first, count, variant.head_size, stored_as), variant
    )


@triton.jit
def _values(rows: tl.tensor, live: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    stored_as: tl.constexpr = variant.value_format
    values = stored_as.load(rows, live, 0, variant.value_columns, variant.value_size, stored_as)
    return _as_operand(values, variant)


@triton.jit
def _as_operand(rows: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """A format gives FP8 only to a product in FP8."""
    if not rows.dtype.is_fp8():
        rows = rows.to(variant.product)
    return rows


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
        query = _queries(q_rows, owned, first, _EXTRA_COLUMNS, variant)
        keys = _keys(k_rows, live, first, _EXTRA_COLUMNS, variant)
        products = tl.dot(query, tl.trans(keys), products, input_precision="ieee")
    return products
