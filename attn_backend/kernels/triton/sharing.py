"""Shared prefixes: what the planner may share, what that costs, and the memory that it takes.

The costs are estimates from the tiles' sizes. They count reads of one key by a request's own tile.
"""

from __future__ import annotations

from attn_backend.kernels.sharing import MOST_SCRATCH_BYTES, most_nodes
from attn_backend.kernels.triton.records import (
    Allotment,
    Node,
    PartOwner,
    Parts,
    SharedWork,
    Sharing,
    Splitting,
)
from attn_backend.kernels.triton.tuning import Tiling
from attn_backend.spec import Limits, Problem

_TILE_COST = 64
_LEAST_GAIN = 64
"""For each block. A batch that leaves the card idle reads its keys again at no cost."""


def limits_and_costs(
    problem: Problem, limits: Limits, tiling: Tiling, splitting: Splitting
) -> Sharing:
    height = tiling.gathered_rows // problem.group_size
    queries = min(height // 2, tiling.rows // problem.group_size, limits.query_len or height)
    depth = most_nodes(limits)
    row_bytes = 4 * (tiling.value_columns + 2)
    tokens = MOST_SCRATCH_BYTES // ((1 + depth) * problem.q_heads * row_bytes)
    key_bytes = problem.token_bytes
    return Sharing(
        queries=queries,
        tokens=min(tokens, limits.tokens, limits.requests * queries),
        depth=depth,
        height=height,
        least_keys=max(tiling.least_split_keys, 4 * tiling.gathered_rows),
        first_row=splitting.slots * problem.kv_heads * tiling.rows,
        # A taller tile has more products to do, but the same keys to load.
        key_cost=(tiling.gathered_rows / tiling.rows) ** 0.5,
        tile_cost=float(_TILE_COST),
        # A node adds a part, and may turn an output into a part too. Each is stored, then loaded.
        part_cost=4 * problem.group_size * row_bytes / key_bytes,
        least_gain=float(_LEAST_GAIN * splitting.slots),
    )


def table_words(limits: Limits, splitting: Splitting, sharing: Sharing) -> SharedWork:
    nodes, node_tokens = limits.requests * sharing.depth, sharing.tokens * sharing.depth
    return SharedWork(
        counts=3,
        saved_keys=2,
        nodes=nodes * len(Node._fields),
        allotments=nodes * len(Allotment._fields),
        owners=node_tokens + splitting.slots,
        part_owners=node_tokens * len(PartOwner._fields),
        parts=limits.requests * len(Parts._fields),
        depths=limits.requests,
        first_own_keys=limits.requests,
    )


def part_rows(problem: Problem, tiling: Tiling, splitting: Splitting, sharing: Sharing) -> int:
    """Enough for any batch, as the splits of all split tiles never outnumber the slots."""
    unsplit = (1 + sharing.depth) * sharing.tokens * problem.q_heads
    return unsplit + splitting.slots * problem.kv_heads * tiling.gathered_rows
