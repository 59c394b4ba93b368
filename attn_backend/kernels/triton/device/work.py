"""Read and write the work list, and name the rows of a tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_backend.kernels.triton.records import (
    Allotment,
    Geometry,
    Node,
    PartOwner,
    Parts,
    Request,
    SharedWork,
    SplitTile,
    WorkList,
    WorkTile,
)

NO_SLOT = tl.constexpr(-1)


class Rows(NamedTuple):
    """Some rows of one KV head."""

    request: Any  # its number; [rows] in a gathered tile
    kv_head: Any
    token: Any  # [rows], in q and out
    head: Any  # [rows]
    owned: Any  # [rows], false where the tile overhangs its request


@triton.jit
def store_records(table: tl.tensor, index: tl.tensor, records: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(records)):
        tl.store(table + index * len(records) + field, records[field], mask=live)


@triton.jit
def load_request(work: WorkList, number: tl.tensor) -> Request:
    at = work.requests + number * 5
    return Request(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@triton.jit
def load_allotment(allotments: tl.tensor, number: tl.tensor) -> Allotment:
    at = allotments + number * 3
    return Allotment(tl.load(at), tl.load(at + 1), tl.load(at + 2))


@triton.jit
def load_work_tile(work: WorkList, index: tl.tensor) -> WorkTile:
    at = work.tiles + index * 6
    return WorkTile(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
    )


@triton.jit
def load_split_tile(work: WorkList, slot: tl.tensor) -> SplitTile:
    at = work.slots + slot * 4
    return SplitTile(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def load_node(shared: SharedWork, number: tl.tensor) -> Node:
    at = shared.nodes + number * 4
    return Node(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def load_part_owner(shared: SharedWork, index: tl.tensor) -> PartOwner:
    at = shared.part_owners + index * 2
    return PartOwner(tl.load(at), tl.load(at + 1))


@triton.jit
def load_parts(shared: SharedWork, number: tl.tensor) -> Parts:
    at = shared.parts + number * 3
    return Parts(tl.load(at), tl.load(at + 1), tl.load(at + 2))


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
    geometry: Geometry, slot: tl.tensor, kv_head: tl.tensor, row: tl.tensor, tile_rows: tl.tensor
) -> tl.tensor:
    """Where a row of a tile has its partial result."""
    return (slot * geometry.kv_heads + kv_head) * tile_rows + row


@triton.jit
def split_range(
    start: tl.tensor, stop: tl.tensor, split: tl.tensor, splits: tl.tensor, step_keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the end key of one KV split of a range. The last splits may be empty."""
    steps = tl.cdiv(tl.maximum(stop - start, 0), step_keys)
    keys = tl.cdiv(steps, splits) * step_keys
    first_key = start + split * keys
    return first_key, tl.minimum(first_key + keys, stop)
