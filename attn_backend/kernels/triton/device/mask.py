"""Which keys a token sees. Tokens and keys count from their request's first.

A range runs from `start` up to `stop`, and is empty unless `stop` is above `start`.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.records import Geometry, Request


@triton.jit
def diagonal(request: Request, token: tl.tensor) -> tl.tensor:
    """The key that `token` is aligned with."""
    return token + request.keys - request.queries


@triton.jit
def visible(request: Request, geometry: Geometry, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that `token` sees. Neither end may fall as the token rises."""
    aligned = diagonal(request, token)
    start = tl.maximum(aligned - geometry.window_left, 0)
    stop = tl.minimum(aligned + geometry.window_right + 1, request.keys)
    return start, tl.where(token < request.queries, stop, 0)


@triton.jit
def seeing(request: Request, geometry: Geometry, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `visible`, for the backward pass: the range of tokens that see `key`."""
    aligned = key - diagonal(request, 0)
    start = tl.maximum(aligned - geometry.window_right, 0)
    stop = tl.minimum(aligned + geometry.window_left + 1, request.queries)
    return start, tl.where(key < request.keys, stop, 0)


@triton.jit
def visible_to_tile(
    request: Request, geometry: Geometry, first_row: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that any row of a tile sees."""
    first = first_row // geometry.group_size
    last = tl.minimum((first_row + rows - 1) // geometry.group_size, request.queries - 1)
    start, _ = visible(request, geometry, first)
    _, stop = visible(request, geometry, tl.maximum(first, last))
    return start, stop


@triton.jit
def within(index: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """[ranges, indices]. One unsigned comparison also rejects an index before the start."""
    size = tl.maximum(stop - start, 0).to(tl.uint32)
    return (index[None, :] - start[:, None]).to(tl.uint32) < size[:, None]
