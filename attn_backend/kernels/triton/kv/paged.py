"""Keys in the pages that a block table lists. Each key finds its own page, so any size works."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_backend.kernels.triton.kv.policies import KeyFinder
from attn_backend.spec import UNBOUNDED, Batch, Problem


class Paging(NamedTuple):
    block_table: Any = "*i32"
    table_stride: Any = "i64"
    page_size: Any = "i32"


@triton.jit
def _find(
    paging: Paging, request: tl.tensor, position: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    column = (position.to(tl.uint32) // paging.page_size.to(tl.uint32)).to(tl.int32)
    entry = paging.block_table + request * paging.table_stride + column
    return tl.load(entry, mask=live, other=0), position - column * paging.page_size, live


def _arguments(batch: Batch, problem: Problem, slots: int) -> Paging:
    assert batch.block_table is not None
    return Paging(batch.block_table.data_ptr(), batch.block_table.stride(0), problem.page_size)


def _key_room(batch: Batch, problem: Problem) -> int:
    assert batch.block_table is not None and problem.page_size is not None
    return min(batch.block_table.shape[1] * problem.page_size, UNBOUNDED)


FINDER = KeyFinder(
    find=_find, signature=Paging(), arguments=_arguments, key_room=_key_room, lookups=1
)
