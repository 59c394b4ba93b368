"""The work list's layout, and the rows and keys that an item stands for."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_backend.kernels.triton.records import Geometry, Request, WorkList

_FIELDS = tl.constexpr(len(Request._fields))


class Rows(NamedTuple):
    """Some rows of one request and one KV head."""

    request: Any  # its number
    kv_head: Any
    token: Any  # [rows], in q and out
    head: Any  # [rows]
    owned: Any  # [rows], false where the tile overhangs its request


@triton.jit
def store_requests(work: WorkList, number: tl.tensor, requests: Request, live: tl.tensor) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(work.requests + number * _FIELDS + field, requests[field], mask=live)


@triton.jit
def load_request(work: WorkList, number: tl.tensor) -> Request:
    fields = work.requests + number * _FIELDS
    return Request(
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 2),
        tl.load(fields + 3),
        tl.load(fields + 4),
        tl.load(fields + 5),
        tl.load(fields + 6),
        tl.load(fields + 7),
    )


@triton.jit
def count_tiles(tokens: tl.tensor, geometry: Geometry, tile_rows: tl.tensor) -> tl.tensor:
    return tl.cdiv(tokens * geometry.group_size, tile_rows)


@triton.jit
def place_item(
    request: Request, geometry: Geometry, item: tl.tensor, tile_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the split of a request's `item`th item.

    Its last tile comes first, since under a causal mask that is the longest.
    """
    tile = count_tiles(request.rows, geometry, tile_rows) - 1 - item // request.splits
    return tile * tile_rows, item % request.splits


@triton.jit
def name_rows(
    number: tl.tensor, request: Request, geometry: Geometry, kv_head: tl.tensor, row: tl.tensor
) -> Rows:
    """A request's rows run through a KV head's query heads, token by token."""
    token = row // geometry.group_size
    head = kv_head * geometry.group_size + row % geometry.group_size
    return Rows(number, kv_head, request.first_row + token, head, token < request.rows)


@triton.jit
def partial_row(
    geometry: Geometry, slot: tl.tensor, kv_head: tl.tensor, row: tl.tensor, tile_rows: tl.constexpr
) -> tl.tensor:
    """Where a row of a tile has its partial result."""
    return (slot * geometry.kv_heads + kv_head) * tile_rows + row
