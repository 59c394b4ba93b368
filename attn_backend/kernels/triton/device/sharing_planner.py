"""The planner of a plan that shares prefixes.

The tokens of a node's requests are gathered into work tiles that read the node's keys once. To the
rest of the planner, a request's shared keys look like left padding, so its own tiles skip them.

A *part* is a request's partial result over one KV split of a node, or of its own keys. Its parts
lie side by side, in the order of their keys. The requests of a node have the same nodes above it,
so each of its splits is the same part for all of them.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.planner import (
    claim_work_tiles,
    count_splits,
    target_split_keys,
    write_work_list,
)
from attn_backend.kernels.triton.device.prefixes import LANES, find_nodes
from attn_backend.kernels.triton.device.work import (
    load_allotment,
    load_node,
    load_request,
    store_records,
)
from attn_backend.kernels.triton.kv.paged import Paging
from attn_backend.kernels.triton.records import (
    Allotment,
    Geometry,
    Lengths,
    Parts,
    SharedWork,
    Sharing,
    Splitting,
    WorkList,
)


@triton.jit
def plan_sharing(
    lengths: Lengths,
    geometry: Geometry,
    splitting: Splitting,
    work: WorkList,
    paging: Paging,
    sharing: Sharing,
    shared: SharedWork,
) -> None:
    totals = find_nodes(lengths, geometry, paging, sharing, shared)
    pays = totals.gain > sharing.least_gain
    tl.store(shared.saved_keys, tl.where(pays, totals.saved_keys, 0))
    tl.debug_barrier()  # From here on a request may have another thread.

    own = _with_padding(lengths, shared.first_own_keys if pays else lengths.leftpad_k)
    gathered = tl.where(pays, totals.gathered_keys * sharing.key_cost, 0.0).to(tl.int64)
    split_keys = target_split_keys(own, geometry, splitting, gathered)
    write_work_list(own, geometry, splitting, work, split_keys)

    node_split_keys = tl.maximum((split_keys / sharing.key_cost).to(tl.int32), sharing.least_keys)
    _allot_parts(lengths, geometry, splitting, work, sharing, shared, pays, node_split_keys)


@triton.jit
def _with_padding(lengths: Lengths, leftpad_k: tl.tensor) -> Lengths:
    return Lengths(
        lengths.cu_seqlens_q,
        lengths.cu_seqlens_k,
        lengths.seqused_q,
        lengths.seqused_k,
        leftpad_k,
        lengths.requests,
        lengths.padded_queries,
        lengths.key_room,
    )


@triton.jit
def _allot_parts(
    lengths: Lengths,
    geometry: Geometry,
    splitting: Splitting,
    work: WorkList,
    sharing: Sharing,
    shared: SharedWork,
    pays: tl.tensor,
    split_keys: tl.tensor,
) -> None:
    """Give each node its work tiles, and each request that shares the room for its parts."""
    tile_count = 0
    end_request = 0
    most_rows = 0
    end_row = sharing.first_row
    for first in range(0, lengths.requests, LANES):
        live = first + tl.arange(0, LANES) < lengths.requests
        number = tl.minimum(first + tl.arange(0, LANES), lengths.requests - 1)
        depth = tl.load(shared.depths + number, mask=live, other=0) * pays.to(tl.int32)
        node_parts = tl.zeros([LANES], tl.int32)
        for level in range(0, tl.max(depth)):
            index, joined = number * sharing.depth + level, level < depth
            node = load_node(shared, index)
            splits = count_splits(node.end_key - node.first_key, split_keys, splitting)
            tiles = tl.where(joined, tl.cdiv(node.tokens, sharing.height) * splits, 0)
            first_tile = tile_count + tl.cumsum(tiles) - tiles
            allotment = Allotment(splits, first_tile, node_parts)
            store_records(shared.allotments, index, allotment, joined)
            claim_work_tiles(shared.owners, index, first_tile, tiles)
            node_parts += tl.where(joined, splits, 0)
            tile_count += tl.sum(tiles)

        rows = tl.where(depth > 0, load_request(work, number).rows * geometry.group_size, 0)
        size = (node_parts + load_allotment(work.allotments, number).splits) * rows
        size *= geometry.kv_heads
        parts = Parts(node_parts, end_row + tl.cumsum(size) - size, rows)
        store_records(shared.parts, number, parts, live)
        end_row += tl.sum(size)
        end_request = tl.maximum(end_request, tl.max(tl.where(depth > 0, number + 1, 0)))
        most_rows = tl.maximum(most_rows, tl.max(rows))
    tl.store(shared.counts, tile_count)
    tl.store(shared.counts + 1, end_request)
    tl.store(shared.counts + 2, most_rows)
