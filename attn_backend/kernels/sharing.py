"""Shared prefixes: the rules that the CUDA and Triton planners have in common."""

from __future__ import annotations

from attn_backend.spec import Limits, Problem

MOST_NODES = 3
"""Shared nodes of the prefix tree, on the way from its root to one request."""
MOST_SCRATCH_BYTES = 64 * 2**20
"""Of the nodes' partial results, before their keys are split."""


def can_share(problem: Problem, limits: Limits) -> bool:
    """A window or ALiBi would treat the shared keys differently for each row."""
    asked = problem.share_prefixes and limits.splits != 1 and limits.requests > 1
    return asked and problem.window[0] < 0 and not problem.alibi


def most_nodes(limits: Limits) -> int:
    """Under `num_splits`, each node takes one of a row's splits, and its own keys another."""
    return min(MOST_NODES, limits.splits - 1) if limits.splits else MOST_NODES
