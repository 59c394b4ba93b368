"""Two kernels, each of which owns what it writes: no atomics, and the same bits on every run.

`query_gradients` holds a tile of one head's queries and walks their keys. It also leaves `Notes`.
`key_gradients` runs after it, holds a tile of one KV head's keys, and walks the queries of each
head that shares them. Its scores are transposed, so that they feed its products from registers.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.backward.records import Notes, Tensors
from attn_backend.kernels.triton.device.logits import load_scale, scale_and_cap
from attn_backend.kernels.triton.device.mask import diagonal, visible
from attn_backend.kernels.triton.device.memory import (
    load_factor,
    load_rows,
    locate,
    present,
    store_rows,
)
from attn_backend.kernels.triton.device.planner import read_request
from attn_backend.kernels.triton.device.softmax import LOG2_E
from attn_backend.kernels.triton.device.work import Rows
from attn_backend.kernels.triton.records import Geometry, Lengths, Logits, Request


@triton.jit
def query_gradients(
    tensors: Tensors,
    notes: Notes,
    lengths: Lengths,
    scoring: Logits,
    geometry: Geometry,
    variant: tl.constexpr,
) -> None:
    heads = geometry.kv_heads * geometry.group_size
    head = tl.program_id(0) % heads
    kv_head = head // geometry.group_size
    # The last tile comes first, since under a causal mask that is the longest.
    slot = (tl.num_programs(0) - 1 - tl.program_id(0)) // heads
    number, request, first = _find_tile(
        lengths, lengths.cu_seqlens_q, lengths.padded_queries, slot, variant.held
    )
    if first >= request.rows:
        return
    token = first + tl.arange(0, variant.held)
    row, owned = request.first_row + token, token < request.rows
    start, stop = visible(request, geometry, token)
    live = stop > start  # The rest may hold NaN.

    query = _load_heads(locate(tensors.q, number, row, head), live, variant)
    d_out = _load_values(locate(tensors.d_out, number, row, head), live, variant)
    out = _load_values(locate(tensors.out, number, row, head), live, variant)
    lse = tl.load(locate(tensors.lse, number, row, head), mask=live, other=0.0) * LOG2_E
    has_d_lse = owned & present(tensors.d_lse.address)
    d_lse = tl.load(locate(tensors.d_lse, number, row, head), mask=has_d_lse, other=0.0)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1) - d_lse
    tl.store(locate(tensors.delta, number, row, head), delta, mask=owned)
    delta = tl.where(live, delta, 0.0)
    note = (head * notes.slots + slot) * variant.held + tl.arange(0, variant.held)
    tl.store(notes.lse + note, lse)
    tl.store(notes.delta + note, delta)

    scale = load_scale(scoring, Rows(number, kv_head, row, head, owned))
    slope = load_factor(scoring.alibi_slopes, number, head)
    lowest, highest = _union(start, stop, request.keys)
    d_query = _accumulator(variant.held, variant.head_columns)
    for first_key in range(lowest, highest, variant.step):
        key = first_key + tl.arange(0, variant.step)
        stored = request.first_key + key
        keys = _load_heads(locate(tensors.k, number, stored, kv_head), key < highest, variant)
        values = _load_values(locate(tensors.v, number, stored, kv_head), key < highest, variant)
        _, d_logits = _weights_and_gradients(
            tl.dot(query, tl.trans(keys), input_precision="ieee"),
            tl.dot(d_out, tl.trans(values), input_precision="ieee") - delta[:, None],
            lse[:, None],
            _within(key, start, stop),
            diagonal(request, token)[:, None] - key[None, :],
            scale,
            scoring.softcap,
            slope,
            variant,
        )
        d_query = tl.dot(d_logits, keys, d_query, input_precision="ieee")
    store_rows(locate(tensors.d_q, number, row, head), owned, d_query * scale, variant.head_size)


@triton.jit
def key_gradients(
    tensors: Tensors,
    notes: Notes,
    lengths: Lengths,
    scoring: Logits,
    geometry: Geometry,
    variant: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % geometry.kv_heads
    slot = tl.program_id(0) // geometry.kv_heads
    number, request, first = _find_tile(
        lengths, lengths.cu_seqlens_k, lengths.key_room, slot, variant.held
    )
    if first >= request.keys:
        return
    key = first + tl.arange(0, variant.held)
    stored = request.first_key + key
    start, stop = _seeing(request, geometry, key)
    live = stop > start  # The rest may hold NaN.
    keys = _load_heads(locate(tensors.k, number, stored, kv_head), live, variant)
    values = _load_values(locate(tensors.v, number, stored, kv_head), live, variant)

    scale = load_scale(scoring, Rows(number, kv_head, stored, kv_head, live))
    lowest, highest = _union(start, stop, request.queries)
    first_step = lowest // variant.step
    steps = tl.where(highest > lowest, tl.cdiv(highest, variant.step) - first_step, 0)
    query_slot = _first_slot(lengths.cu_seqlens_q, lengths.padded_queries, number, variant.held)
    d_keys = _accumulator(variant.held, variant.head_columns)
    d_values = _accumulator(variant.held, variant.value_columns)
    # One loop over steps and heads keeps one pipeline of loads going.
    for turn in range(steps * geometry.group_size):
        head = kv_head * geometry.group_size + turn % geometry.group_size
        token = (first_step + turn // geometry.group_size) * variant.step + tl.arange(
            0, variant.step
        )
        row, asking = request.first_row + token, (token >= lowest) & (token < highest)
        query = _load_heads(locate(tensors.q, number, row, head), asking, variant)
        d_out = _load_values(locate(tensors.d_out, number, row, head), asking, variant)
        note = (head * notes.slots + query_slot) * variant.held + token
        lse, delta = tl.load(notes.lse + note), tl.load(notes.delta + note)
        weights, d_logits = _weights_and_gradients(
            tl.dot(keys, tl.trans(query), input_precision="ieee"),
            tl.dot(values, tl.trans(d_out), input_precision="ieee") - delta[None, :],
            lse[None, :],
            _within(token, start, stop),
            diagonal(request, token)[None, :] - key[:, None],
            scale,
            scoring.softcap,
            load_factor(scoring.alibi_slopes, number, head),
            variant,
        )
        d_values = tl.dot(weights, d_out, d_values, input_precision="ieee")
        d_keys = tl.dot(d_logits, query, d_keys, input_precision="ieee")
    store_rows(
        locate(tensors.d_k, number, stored, kv_head), live, d_keys * scale, variant.head_size
    )
    store_rows(locate(tensors.d_v, number, stored, kv_head), live, d_values, variant.value_size)


@triton.jit
def _weights_and_gradients(
    products: tl.tensor,
    centred: tl.tensor,
    lse: tl.tensor,
    seen: tl.tensor,
    distance: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    slope: tl.tensor,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and the gradient of `scale * products`. `centred` is v·d_out - delta."""
    logits = scale_and_cap(products, scale, softcap, variant.softcap)
    if variant.softcap:
        tanh = logits * (1 / (softcap * LOG2_E))
        centred *= 1 - tanh * tanh
    if variant.alibi:
        logits -= slope * LOG2_E * tl.abs(distance)
    weights = tl.where(seen, tl.exp2(logits - lse), 0.0)
    return weights.to(variant.product), (weights * centred).to(variant.product)


@triton.jit
def _find_tile(
    lengths: Lengths, edges: tl.tensor, padded: tl.tensor, slot: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, Request, tl.tensor]:
    """The request that owns a slot of the grid, and the first token of the slot's tile.

    Request n's slots start at `n + tokens before it // size`. That leaves it enough of them and at
    most one too many, so a bisection stands in for a plan.
    """
    low, high = tl.zeros_like(lengths.requests), lengths.requests
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_slot(edges, padded, middle, size) <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first_row, rows, queries, first_key, keys = read_request(lengths, low)
    tile = slot - _first_slot(edges, padded, low, size)
    rows, keys = tl.where(tile < 0, 0, rows), tl.where(tile < 0, 0, keys)
    request = Request(first_row, rows, queries, first_key, keys, 1, 0, 0)
    return low, request, tl.maximum(tile, 0) * size


@triton.jit
def _first_slot(
    edges: tl.tensor, padded: tl.tensor, number: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    return number + tl.load(edges + number, mask=present(edges), other=number * padded) // size


@triton.jit
def _seeing(request: Request, geometry: Geometry, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `visible`: the tokens from `start` up to `stop` see `key`."""
    aligned = key - diagonal(request, 0)
    start = tl.maximum(aligned - geometry.window_right, 0)
    stop = tl.minimum(aligned + geometry.window_left + 1, request.queries)
    return start, tl.where(key < request.keys, stop, 0)


@triton.jit
def _union(start: tl.tensor, stop: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the intervals that are not empty. None reaches past `end`."""
    return tl.min(tl.where(stop > start, start, end)), tl.max(tl.where(stop > start, stop, 0))


@triton.jit
def _within(index: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """[intervals, indices]. Unsigned, an index before the start is out of range too."""
    size = tl.maximum(stop - start, 0).to(tl.uint32)
    return (index[None, :] - start[:, None]).to(tl.uint32) < size[:, None]


@triton.jit
def _accumulator(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """Triton 3.6 takes a record's field in a shape only after it has passed as an argument."""
    return tl.zeros([rows, columns], tl.float32)


@triton.jit
def _load_heads(rows: tl.tensor, live: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, variant.head_columns)
    return load_rows(rows, live, columns, variant.head_size).to(variant.product)


@triton.jit
def _load_values(rows: tl.tensor, live: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, variant.value_columns)
    return load_rows(rows, live, columns, variant.value_size).to(variant.product)
