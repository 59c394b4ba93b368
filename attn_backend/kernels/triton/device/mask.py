"""Which keys a token sees. Tokens and keys count from their request's first."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.records import Geometry, Request


@triton.jit
def diagonal(request: Request, token: tl.tensor) -> tl.tensor:
    """The key that `token` is aligned with."""
    return token + request.keys - request.queries


@triton.jit
def visible(request: Request, geometry: Geometry, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys from `start` up to `stop`. There are none if `stop` is not above `start`."""
    aligned = diagonal(request, token)
    start = tl.maximum(aligned - geometry.window_left, 0)
    stop = tl.minimum(aligned + geometry.window_right + 1, request.keys)
    return start, tl.where(token < request.queries, stop, 0)


@triton.jit
def visible_to_tile(
    request: Request, geometry: Geometry, first_row: tl.tensor, rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that any row of a tile sees."""
    first = first_row // geometry.group_size
    last = tl.minimum((first_row + rows - 1) // geometry.group_size, request.queries - 1)
    start, _ = visible(request, geometry, first)
    _, stop = visible(request, geometry, tl.maximum(first, last))
    return start, stop
