"""Two kernels, each of which owns what it writes: no atomics, and the same bits on every run.

`query_gradients` holds a tile of one head's queries and walks their keys. It also writes the
`RowStatistics`. `key_gradients` runs after it, holds a tile of one KV head's keys, and walks the
queries of each head that shares them. Its scores are transposed, so that they feed its products
from registers.
"""

import triton
import triton.language as tl

from attn_backend.kernels.gradients import LARGE_LSE
from attn_backend.kernels.triton.backward.records import RowStatistics, Tensors
from attn_backend.kernels.triton.backward.renormalise import renormalise
from attn_backend.kernels.triton.backward.sums import add_product, begin_sum, end_sum
from attn_backend.kernels.triton.backward.tiles import (
    find_tile,
    first_tile,
    load_keys,
    load_queries,
    load_values,
    union,
)
from attn_backend.kernels.triton.device.logits import load_scale, score_unit, to_scores
from attn_backend.kernels.triton.device.mask import diagonal, seeing, visible, within
from attn_backend.kernels.triton.device.memory import load_factor, locate, present, store_rows
from attn_backend.kernels.triton.device.softmax import LOG2_E
from attn_backend.kernels.triton.records import Geometry, Lengths, Logits, Request, Sinks

_LARGE_LSE = tl.constexpr(LARGE_LSE)
_FLAGS = tl.constexpr(256)  # read at a time


@triton.jit
def query_gradients(
    tensors: Tensors,
    statistics: RowStatistics,
    lengths: Lengths,
    scoring: Logits,
    geometry: Geometry,
    sinks: Sinks,
    variant: tl.constexpr,
) -> None:
    heads = geometry.kv_heads * geometry.group_size
    head = tl.program_id(0) % heads
    kv_head = head // geometry.group_size
    # The last tile comes first, since under a causal mask that is the longest.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // heads
    number, request, first = find_tile(
        lengths, lengths.cu_seqlens_q, lengths.padded_queries, tile, variant.held
    )
    if first >= request.rows:
        return
    token = first + tl.arange(0, variant.held)
    row, owned = request.first_row + token, token < request.rows
    start, stop = visible(request, geometry, token)
    live = stop > start  # The other rows may hold NaN.

    query, d_out = load_queries(tensors, number, row, head, live, variant)
    out = load_values(locate(tensors.out, number, row, head), live, variant)
    out_dot = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    lse = tl.load(locate(tensors.lse, number, row, head), mask=live, other=0.0)
    reference, offset = tl.zeros_like(lse), lse * LOG2_E
    large = tl.abs(lse) > _LARGE_LSE
    renormalised = tl.max(large.to(tl.int32))
    if renormalised:
        new_reference, new_offset, new_out_dot = renormalise(
            tensors, scoring, sinks, geometry, number, request, token, head, query, d_out, lse,
            out_dot, variant,
        )  # fmt: skip
        reference = tl.where(large, new_reference, reference)
        offset = tl.where(large, new_offset, offset)
        out_dot = tl.where(large, new_out_dot, out_dot)
    offset -= variant.weight_exponent

    has_d_lse = owned & present(tensors.d_lse.address)
    delta = out_dot - tl.load(locate(tensors.d_lse, number, row, head), mask=has_d_lse, other=0.0)
    tl.store(locate(tensors.delta, number, row, head), delta, mask=owned)
    delta = tl.where(live, delta, 0.0)
    entry = (head * statistics.row_tiles + tile) * variant.held + tl.arange(0, variant.held)
    tl.store(statistics.renormalised + head * statistics.row_tiles + tile, renormalised)
    tl.store(statistics.reference + entry, reference)
    tl.store(statistics.offset + entry, offset)
    tl.store(statistics.delta + entry, delta)

    scale = load_scale(scoring, number, kv_head)
    unit = score_unit(scale, scoring.softcap, variant)
    slope = load_factor(scoring.alibi_slopes, number, head)
    lowest, highest = union(start, stop, request.keys)
    d_query, size = begin_sum(variant.held, variant.head_columns)
    for first_key in range(lowest, highest, variant.step):
        key = first_key + tl.arange(0, variant.step)
        stored = request.first_key + key
        keys, values = load_keys(tensors, number, stored, kv_head, key < highest, variant)
        products = tl.dot(query, tl.trans(keys), input_precision="ieee")
        centred = tl.dot(d_out, tl.trans(values), input_precision="ieee") - delta[:, None]
        distance = diagonal(request, token)[:, None] - key[None, :]
        scores, tanh = to_scores(products, scale, scoring.softcap, slope, distance, variant)
        scores -= reference[:, None]
        seen = within(key, start, stop)
        _weights, d_logits = _weigh(scores, unit, offset[:, None], seen, centred, tanh, variant)
        d_query, size = add_product(d_query, size, d_logits, keys)
    d_query = end_sum(d_query, size, scale, variant)
    store_rows(locate(tensors.d_q, number, row, head), owned, d_query, variant.head_size)


@triton.jit
def key_gradients(
    tensors: Tensors,
    statistics: RowStatistics,
    lengths: Lengths,
    scoring: Logits,
    geometry: Geometry,
    variant: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % geometry.kv_heads
    tile = tl.program_id(0) // geometry.kv_heads
    number, request, first = find_tile(
        lengths, lengths.cu_seqlens_k, lengths.key_room, tile, variant.held
    )
    if first >= request.keys:
        return
    key = first + tl.arange(0, variant.held)
    first_row_tile = first_tile(lengths.cu_seqlens_q, lengths.padded_queries, number, variant.held)
    row_tiles = tl.cdiv(request.queries, variant.held)
    # The references take registers that the loop lacks, so ordinary inputs get one without them.
    if _any_renormalised(statistics, geometry, kv_head, first_row_tile, row_tiles):
        _walk_queries(
            tensors, statistics, scoring, geometry, number, request, kv_head, key, first_row_tile,
            True, variant,
        )  # fmt: skip
    else:
        _walk_queries(
            tensors, statistics, scoring, geometry, number, request, kv_head, key, first_row_tile,
            False, variant,
        )  # fmt: skip


@triton.jit
def _any_renormalised(
    statistics: RowStatistics,
    geometry: Geometry,
    kv_head: tl.tensor,
    first_row_tile: tl.tensor,
    row_tiles: tl.tensor,
) -> tl.tensor:
    """Among these tiles of rows, in any query head of `kv_head`."""
    count = row_tiles * geometry.group_size
    found = tl.zeros([_FLAGS], tl.int32)
    for first in range(0, count, _FLAGS):
        index = first + tl.arange(0, _FLAGS)
        head = kv_head * geometry.group_size + index // row_tiles
        entry = head * statistics.row_tiles + first_row_tile + index % row_tiles
        found |= tl.load(statistics.renormalised + entry, mask=index < count, other=0)
    return tl.max(found) != 0


@triton.jit
def _walk_queries(
    tensors: Tensors,
    statistics: RowStatistics,
    scoring: Logits,
    geometry: Geometry,
    number: tl.tensor,
    request: Request,
    kv_head: tl.tensor,
    key: tl.tensor,
    first_row_tile: tl.tensor,
    renormalised: tl.constexpr,
    variant: tl.constexpr,
) -> None:
    """Sum and store the gradients of a tile of keys and values."""
    stored = request.first_key + key
    start, stop = seeing(request, geometry, key)
    live = stop > start  # The other keys may hold NaN.
    keys, values = load_keys(tensors, number, stored, kv_head, live, variant)

    scale = load_scale(scoring, number, kv_head)
    unit = score_unit(scale, scoring.softcap, variant)
    lowest, highest = union(start, stop, request.queries)
    first_step = lowest // variant.step
    steps = tl.where(highest > lowest, tl.cdiv(highest, variant.step) - first_step, 0)
    d_keys, size = begin_sum(variant.held, variant.head_columns)
    d_values, _size = begin_sum(variant.held, variant.value_columns)
    # One loop over steps and heads keeps one pipeline of loads going.
    for index in range(steps * geometry.group_size):
        head = kv_head * geometry.group_size + index % geometry.group_size
        first_token = (first_step + index // geometry.group_size) * variant.step
        token = first_token + tl.arange(0, variant.step)
        row, wanted = request.first_row + token, (token >= lowest) & (token < highest)
        query, d_out = load_queries(tensors, number, row, head, wanted, variant)
        entry = (head * statistics.row_tiles + first_row_tile) * variant.held + token
        offset = _load_statistic(statistics.offset + entry, wanted, variant)
        delta = _load_statistic(statistics.delta + entry, wanted, variant)
        slope = load_factor(scoring.alibi_slopes, number, head)

        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        centred = tl.dot(values, tl.trans(d_out), input_precision="ieee") - delta[None, :]
        distance = diagonal(request, token)[None, :] - key[:, None]
        scores, tanh = to_scores(products, scale, scoring.softcap, slope, distance, variant)
        if renormalised:
            scores -= _load_statistic(statistics.reference + entry, wanted, variant)[None, :]
        seen = within(token, start, stop)
        weights, d_logits = _weigh(scores, unit, offset[None, :], seen, centred, tanh, variant)
        d_values = tl.dot(weights.to(d_out.dtype), d_out, d_values, input_precision="ieee")
        d_keys, size = add_product(d_keys, size, d_logits, query)
    d_keys = end_sum(d_keys, size, scale, variant)
    d_values *= 0.5**variant.weight_exponent
    store_rows(locate(tensors.d_k, number, stored, kv_head), live, d_keys, variant.head_size)
    store_rows(locate(tensors.d_v, number, stored, kv_head), live, d_values, variant.value_size)


@triton.jit
def _weigh(
    scores: tl.tensor,
    unit: tl.tensor,
    offset: tl.tensor,
    seen: tl.tensor,
    centred: tl.tensor,
    tanh: tl.tensor,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and the gradient of `scale * q·k`. `centred` is v·d_out - delta.

    Both are 2^`weight_exponent` times too large.
    """
    if variant.softcap:
        centred *= 1 - tanh * tanh
    weights = tl.where(seen, tl.exp2(scores * (unit * LOG2_E) - offset), 0.0)
    return weights, weights * centred


@triton.jit
def _load_statistic(entries: tl.tensor, wanted: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """A step needs a mask only if it can reach past the request's last tile."""
    if variant.step > variant.held:
        values = tl.load(entries, mask=wanted, other=0.0)
    else:
        values = tl.load(entries)
    return values
