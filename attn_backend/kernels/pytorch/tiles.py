"""Cut requests into tiles of query rows, and stack tiles of like size for batched ops."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch

from attn_backend.kernels.requests import Request
from attn_backend.spec import Problem

_MAX_ROWS = 128
_MAX_KEYS_PER_STEP = 512
_INVARIANT_ROWS = 16
_INVARIANT_KEYS_PER_STEP = 128
_GROUP_ELEMENTS = 1 << 22
"""Float32 values that a group's queries, keys, values and scores take in one step."""


@dataclass(frozen=True)
class _Tile:
    request: Request
    rows: range  # of the request; may overhang it at either end
    visible: list[range]  # each row's keys
    keys: range  # their union


@dataclass(frozen=True)
class TileGroup:
    """Tiles with equally many rows. Tensors are [tiles, rows] or [tiles, 1]."""

    request: torch.Tensor
    row: torch.Tensor  # index into q's token axis, clamped to the request's own rows
    owned: torch.Tensor  # false where the tile overhangs its request
    diagonal: torch.Tensor  # the key that the row is aligned with
    visible_start: torch.Tensor
    visible_stop: torch.Tensor
    first_key: torch.Tensor  # where the request's key 0 is stored
    lowest_key: torch.Tensor  # the lowest and the highest key that any row of the tile sees
    highest_key: torch.Tensor
    origin: torch.Tensor  # the key that the first step starts at
    keys_per_step: int
    steps: int


def cut_tiles(requests: list[Request], problem: Problem, device: torch.device) -> list[TileGroup]:
    """Groups that cover every row of every request once, each in bounded memory."""
    # Sizes round up to powers of two, so that padding at most doubles either side of a tile.
    by_size: dict[tuple[int, int], list[_Tile]] = defaultdict(list)
    for request in requests:
        for rows in _row_ranges(request, problem.batch_invariant):
            visible = [request.visible(row, problem.window) for row in rows]
            seen = [keys for keys in visible if keys]
            keys = range(seen[0].start, seen[-1].stop) if seen else range(0)
            by_size[len(rows), _round_up(len(keys))].append(_Tile(request, rows, visible, keys))

    groups = []
    for (height, span), tiles in by_size.items():
        if problem.batch_invariant:
            # A library may pick its algorithm by the batch size, so each tile goes alone.
            step, count, boundary = _INVARIANT_KEYS_PER_STEP, 1, _INVARIANT_KEYS_PER_STEP
        else:
            step, boundary = min(max(span, 1), _MAX_KEYS_PER_STEP), 1
            width = problem.head_size + problem.value_size
            elements = height * problem.q_heads * (step + width) + step * problem.kv_heads * width
            count = max(_GROUP_ELEMENTS // elements, 1)
        for i in range(0, len(tiles), count):
            groups.append(_stack(tiles[i : i + count], step, boundary, device))
    return groups


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0


def _row_ranges(request: Request, batch_invariant: bool) -> list[range]:
    if not request.rows:
        return []
    height, start = min(_round_up(request.rows), _MAX_ROWS), 0
    if batch_invariant:
        # A position keeps its place in the tile however the prompt was chunked.
        height = _INVARIANT_ROWS
        start = -((request.keys - request.queries) % height)
    return [range(row, row + height) for row in range(start, request.rows, height)]


def _stack(tiles: list[_Tile], step: int, boundary: int, device: torch.device) -> TileGroup:
    def column(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, device=device)[:, None]

    requests = [tile.request for tile in tiles]
    origins = [tile.keys.start // boundary * boundary for tile in tiles]
    longest = max(tile.keys.stop - origin for tile, origin in zip(tiles, origins, strict=True))
    row = torch.tensor([list(tile.rows) for tile in tiles], device=device)
    own_row = row.clamp(min=0).minimum(column([request.rows - 1 for request in requests]))
    visible = torch.tensor(
        [[(keys.start, keys.stop) for keys in tile.visible] for tile in tiles], device=device
    )
    return TileGroup(
        request=column([request.index for request in requests]),
        row=own_row + column([request.first_row for request in requests]),
        owned=own_row == row,
        diagonal=row + column([request.keys - request.queries for request in requests]),
        visible_start=visible[..., 0],
        visible_stop=visible[..., 1],
        first_key=column([request.first_key for request in requests]),
        lowest_key=column([tile.keys.start for tile in tiles]),
        highest_key=column([tile.keys.stop - 1 for tile in tiles]),
        origin=column(origins),
        keys_per_step=step,
        steps=-(-longest // step),
    )
