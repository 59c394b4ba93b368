"""Find the shared prefixes in the block table, and make nodes of those that pay.

Requests whose block tables start with the same pages form a tree, which is descended in rounds. In
each, the requests that have agreed so far and have the same next page form a cluster. Its longest
request leads it. The others compare their pages with the leader's, every one, so any table gives a
right plan. Then the cluster picks the lengths at which sharing gains most, and goes on from there.

Each request has a lane of the tensors here. Columns count pages.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.mask import visible
from attn_backend.kernels.triton.device.planner import read_request
from attn_backend.kernels.triton.device.work import store_records
from attn_backend.kernels.triton.kv.paged import Paging
from attn_backend.kernels.triton.records import (
    Geometry,
    Lengths,
    Node,
    PartOwner,
    SharedWork,
    Sharing,
)

_LANE_BITS = tl.constexpr(8)
LANES = tl.constexpr(1 << _LANE_BITS.value)
"""Requests share within each run of this many."""
_MOST_COLUMNS = tl.constexpr(2**22)  # A column and a lane then fit in 31 bits.
_ONE_REQUEST = tl.constexpr(2**16)  # Above the tokens of all lanes, so that one sum counts both.
_ROUNDS = tl.constexpr(6)
_NODES_IN_CLUSTER = tl.constexpr(4)
# How many of each the block takes at a time.
_SLICE = tl.constexpr(32)
_COLUMNS = tl.constexpr(128)


class Totals(NamedTuple):
    """Sums over the nodes so far."""

    tokens: Any
    gain: Any
    gathered_keys: Any  # reads of a key by gathered tiles
    saved_keys: Any


class _Lanes(NamedTuple):
    number: Any  # [lanes], of the request
    used: Any  # The lanes from this one on cannot share.
    tokens: Any  # [lanes]
    limit: Any  # [lanes], the pages that all of the request's queries see whole


class _Path(NamedTuple):
    """The nodes that each request has joined."""

    depth: Any  # [lanes]
    end: Any  # [lanes], the column after the last of them


@triton.jit
def find_nodes(
    lengths: Lengths, geometry: Geometry, paging: Paging, sharing: Sharing, shared: SharedWork
) -> Totals:
    """Write the nodes and their tokens, and each request's depth and first own key."""
    zero = tl.zeros([], tl.int64)
    totals = Totals(tl.zeros([], tl.int32), tl.zeros([], tl.float32), zero, zero)
    candidates = 0
    for first in range(0, lengths.requests, LANES):
        lane = tl.arange(0, LANES)
        number = first + lane
        request = read_request(lengths, number)
        # Only a request with few queries gains: many fill a tile on their own.
        few = (request.rows <= sharing.queries) & (request.queries == request.rows)
        _, seen = visible(request, geometry, 0)
        limit = tl.minimum(seen // paging.page_size, _MOST_COLUMNS)
        tokens = tl.where(few & (request.first_key == 0) & (limit > 0), request.rows, 0)
        fits = (tokens > 0) & (candidates + tl.cumsum(tokens) <= sharing.tokens)
        candidates += tl.sum(tokens)

        used = tl.max(tl.where(fits, lane + 1, 0))
        lanes = _Lanes(number, used, tokens, tl.where(fits, limit, 0))
        path, totals = _descend(lanes, paging, sharing, shared, totals)
        own_key = request.first_key + path.end * paging.page_size
        tl.store(shared.depths + number, path.depth, mask=number < lengths.requests)
        tl.store(shared.first_own_keys + number, own_key, mask=number < lengths.requests)
    return totals


@triton.jit
def _descend(
    lanes: _Lanes, paging: Paging, sharing: Sharing, shared: SharedWork, totals: Totals
) -> tuple[_Path, Totals]:
    lane = tl.arange(0, LANES)
    zeros = tl.zeros([LANES], tl.int32)
    path = _Path(zeros, zeros)
    # Requests with the same last leader and the same column agree on all pages before it.
    leader = zeros
    column = zeros
    rounds = _ROUNDS
    while rounds > 0:
        searching = (column < lanes.limit) & (path.depth < sharing.depth)
        page = tl.load(_entry(paging, lanes.number, column), mask=searching, other=0)
        branch = page.to(tl.int64) << 32 | (column << _LANE_BITS | leader).to(tl.int64)
        branch = tl.where(searching, branch, _alone())
        leader = _best_lane(branch, lanes.limit << _LANE_BITS, lanes.used)
        rounds = tl.where(_any(leader != lane), rounds - 1, -1)
        if rounds >= 0:
            match = _compare_with_leader(lanes, paging, leader, column + 1)
            # A request that joins no node goes on with those that left the leader where it did.
            column = match
            waiting = searching
            tries = _NODES_IN_CLUSTER
            while tries > 0:
                cluster = tl.where(waiting, leader, _alone())
                proposes = waiting & (leader != lane)
                joins, path, totals = _make_nodes(
                    lanes, cluster, proposes, match, path, paging, sharing, shared, totals
                )
                column = tl.where(joins, path.end, column)
                waiting &= ~joins
                tries = tl.where(_any(joins) & _any(proposes & ~joins), tries - 1, 0)
    return path, totals


@triton.jit
def _compare_with_leader(
    lanes: _Lanes, paging: Paging, leader: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """The first column from `start` on in which a request differs from its leader, or its limit."""
    lane = tl.arange(0, LANES)
    start = tl.where(leader == lane, lanes.limit, start)
    leaders_number = lanes.number - lane + leader
    matches = lanes.limit
    for first in range(0, lanes.used, _SLICE):
        ours, theirs = _slice(lanes.number, first), _slice(leaders_number, first)
        compared = _slice(start, first)
        match = _slice(lanes.limit, first)
        while _any(compared < match):
            column = compared[:, None] + tl.arange(0, _COLUMNS)[None, :]
            live = column < match[:, None]
            our_page = tl.load(_entry(paging, ours[:, None], column), mask=live, other=0)
            their_page = tl.load(_entry(paging, theirs[:, None], column), mask=live, other=0)
            match = tl.min(tl.where(our_page != their_page, column, match[:, None]), 1)
            compared += _COLUMNS
        matches = tl.where(lane >= first, tl.gather(match, lane % _SLICE, 0), matches)
    return tl.minimum(matches, lanes.limit)


@triton.jit
def _make_nodes(
    lanes: _Lanes,
    cluster: tl.tensor,
    proposes: tl.tensor,
    match: tl.tensor,
    path: _Path,
    paging: Paging,
    sharing: Sharing,
    shared: SharedWork,
    totals: Totals,
) -> tuple[tl.tensor, _Path, Totals]:
    """Each cluster makes its best node, if one pays. The first result says who joined one."""
    lane = tl.arange(0, LANES)
    # A request proposes a node that ends at its own match, for all that match as far.
    census = _sum_from(cluster, match, lanes.tokens + _ONE_REQUEST, lanes.used)
    requests, tokens = census // _ONE_REQUEST, census % _ONE_REQUEST
    tiles = tl.cdiv(tokens, sharing.height)
    keys = (match - path.end) * paging.page_size
    gain = (requests - tiles * sharing.key_cost) * keys
    gain -= tiles * sharing.tile_cost + tokens * sharing.part_cost
    gain = tl.where(proposes & (gain > 1), gain, 0.0)
    joins = gain > 0
    if _any(joins):
        # A positive float orders as its bits do.
        best = _best_lane(cluster, gain.to(tl.int32, bitcast=True) & -LANES, lanes.used)
        end = tl.gather(match, best, 0)
        joins = (tl.gather(gain, best, 0) > 0) & (match >= end)

        # The node's work tiles belong to the request that proposed it.
        makes = joins & (best == lane)
        made = tl.where(makes, tokens, 0)
        first_token = tl.gather(totals.tokens + tl.cumsum(made) - made, best, 0)
        node = Node(path.end * paging.page_size, end * paging.page_size, first_token, made)
        store_records(shared.nodes, lanes.number * sharing.depth + path.depth, node, joins)
        place = _sum_from(tl.where(joins, best, _alone()), lane, lanes.tokens, lanes.used)
        for token in range(0, tl.max(tl.where(joins, lanes.tokens, 0))):
            index = first_token + place - lanes.tokens + token
            owner = PartOwner(lanes.number, token)
            store_records(shared.part_owners, index, owner, joins & (token < lanes.tokens))

        made_keys = tl.where(makes, keys, 0).to(tl.int64)
        totals = Totals(
            totals.tokens + tl.sum(made),
            totals.gain + tl.sum(tl.where(makes, gain, 0.0)),
            totals.gathered_keys + tl.sum(tiles * made_keys),
            totals.saved_keys + tl.sum((requests - tiles) * made_keys),
        )
        path = _Path(path.depth + joins.to(tl.int32), tl.where(joins, end, path.end))
    return joins, path, totals


@triton.jit
def _best_lane(cluster: tl.tensor, score: tl.tensor, used: tl.tensor) -> tl.tensor:
    """For each lane, that of its cluster with the highest score. Scores are multiples of LANES."""
    ranked = score | tl.arange(0, LANES)
    best = ranked
    for first in range(0, used, _SLICE):
        same = _slice(cluster, first)[:, None] == cluster[None, :]
        best = tl.maximum(best, tl.max(tl.where(same, _slice(ranked, first)[:, None], 0), 0))
    return best & (LANES - 1)


@triton.jit
def _sum_from(cluster: tl.tensor, rank: tl.tensor, values: tl.tensor, used: tl.tensor) -> tl.tensor:
    """For each lane, the sum over those of its cluster whose rank is at least its own."""
    total = tl.zeros([LANES], tl.int32)
    for first in range(0, used, _SLICE):
        counts = _slice(cluster, first)[:, None] == cluster[None, :]
        counts &= _slice(rank, first)[:, None] >= rank[None, :]
        total += tl.sum(tl.where(counts, _slice(values, first)[:, None], 0), 0)
    return total


@triton.jit
def _alone() -> tl.tensor:
    """A cluster for each lane. No other cluster has bit 31 set."""
    return -1 - tl.arange(0, LANES)


@triton.jit
def _slice(values: tl.tensor, first: tl.tensor) -> tl.tensor:
    return tl.gather(values, first + tl.arange(0, _SLICE), 0)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _entry(paging: Paging, number: tl.tensor, column: tl.tensor) -> tl.tensor:
    return paging.block_table + number * paging.table_stride + column
