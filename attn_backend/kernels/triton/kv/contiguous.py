"""Keys in consecutive rows. A packed tensor has no outer stride, so it ignores the request."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.kv.policies import KeyFinder


@triton.jit
def _find(
    unused: tl.tensor, request: tl.tensor, position: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return request, position, live


FINDER = KeyFinder(
    find=_find,
    signature="i32",
    arguments=lambda batch, problem, slots: 0,
    key_room=lambda batch, problem: batch.padded_keys,
    lookups=0,
)
