"""Shared prefixes: the CUDA planner's limits, costs and buffers."""

from __future__ import annotations

from attn_backend.kernels.cuda.variant import LARGEST_GROUP, Variant
from attn_backend.kernels.sharing import MOST_SCRATCH_BYTES, most_nodes
from attn_backend.spec import Limits, Problem

# These mirror `csrc/schedule/sharing.cuh`; a test holds them equal.
PLAN_BYTES = 16
OWNER_BYTES = 8
TOKEN_PARTS_BYTES = 16
SPLITS_BYTES = 8
COUNTERS = 3

_PARTS_PER_TOKEN = 3  # its own, and two nodes' on average
_MERGE_NS = 4000
_CONTENTION = 2.6
"""How much slower an SM reads while all others do. A page that is read once comes from memory at
that rate, but requests that each read it at about the same time find it in L2."""


def fixed_arguments(
    problem: Problem, limits: Limits, variant: Variant, planned: dict[str, int]
) -> dict[str, int]:
    """The planner's limits for sharing, given its other arguments."""
    height = min(planned["prefill_tokens"], LARGEST_GROUP)
    token_bytes = _PARTS_PER_TOKEN * problem.q_heads * row_bytes(problem)
    tokens = min(limits.tokens, MOST_SCRATCH_BYTES // token_bytes) if variant.shares else 0
    # `num_splits` bounds a row's parts times the splits of each.
    nodes = most_nodes(limits)
    return {
        "sharing_queries": height // 2,
        "sharing_tokens": tokens,
        "sharing_nodes": nodes,
        "sharing_height": height,
        "max_splits": planned["max_splits"] // (nodes + 1 if tokens and limits.splits else 1),
        "capacity": planned["capacity"] + (_PARTS_PER_TOKEN - 1) * tokens,
    }


def cost_arguments(problem: Problem, variant: Variant, unit_ns: float) -> dict[str, float]:
    """What a node costs and saves on one KV head, in the planner's unit."""
    if not variant.shares:
        return dict.fromkeys(
            ("own_key_cost", "shared_key_cost", "part_cost", "prefix_merge_cost"), 0
        )
    costs, tiles = variant.costs, variant.tiles
    gathered_ns = costs.prefill_step_cost / tiles.prefill_keys
    own_ns = read_ns = gathered_ns
    if tiles.decode_rows:
        own_ns = costs.decode_step_cost / (tiles.decode_warps * tiles.decode_keys)
        read_ns = _CONTENTION * own_ns
    key_bytes = problem.token_bytes
    # A node adds a part, and may turn an output into a part too. Each is stored, and then loaded.
    part_bytes = 4 * problem.group_size * row_bytes(problem)
    return {
        "own_key_cost": own_ns / unit_ns,
        "shared_key_cost": max(gathered_ns, read_ns) / unit_ns,
        "part_cost": part_bytes * own_ns / key_bytes / unit_ns,
        "prefix_merge_cost": round(_MERGE_NS / unit_ns),
    }


def parts(fixed: dict[str, int]) -> int:
    return _PARTS_PER_TOKEN * fixed["sharing_tokens"]


def row_bytes(problem: Problem) -> int:
    """Of one head of a part: its output, its softmax total, and where its other splits lie."""
    return 4 * (problem.value_size + 2) + SPLITS_BYTES


def buffer_sizes(limits: Limits, fixed: dict[str, int]) -> dict[str, int]:
    """In bytes, by the member of `PlanParams` that points to each."""
    requests = limits.requests if fixed["sharing_tokens"] else 0
    return {
        "sharing": PLAN_BYTES,
        "first_own_part": 4 * requests,
        "shared_keys": 4 * requests,
        "part_owners": OWNER_BYTES * parts(fixed),
        "token_parts": TOKEN_PARTS_BYTES * fixed["sharing_tokens"],
    }
