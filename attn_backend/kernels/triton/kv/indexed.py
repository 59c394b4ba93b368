"""Keys in the slots that each query lists."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_backend.kernels.triton.kv.policies import KeyFinder
from attn_backend.spec import Batch, Problem


class Lists(NamedTuple):
    indices: Any = "*i32"
    stride: Any = "i64"
    page_size: Any = "i32"
    slots: Any = "i32"  # of the cache


@triton.jit
def _find(
    lists: Lists, request: tl.tensor, position: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    slot = tl.load(lists.indices + request * lists.stride + position, mask=live, other=-1)
    page = (slot.to(tl.uint32) // lists.page_size.to(tl.uint32)).to(tl.int32)
    return page, slot - page * lists.page_size, (slot >= 0) & (slot < lists.slots)


def _arguments(batch: Batch, problem: Problem, slots: int) -> Lists:
    assert batch.indices is not None
    return Lists(batch.indices.data_ptr(), batch.indices.stride(0), problem.page_size, slots)


FINDER = KeyFinder(
    find=_find,
    signature=Lists(),
    arguments=_arguments,
    key_room=lambda batch, problem: batch.padded_keys,
    lookups=1,
    has_gaps=True,
)
