"""What the planner believes of each kernel. Only this module reads the families' internals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.cuda.planner import MOST_BLOCKS
from attn_backend.kernels.selection import FAMILIES, support
from attn_backend.spec import Card, Limits
from benchmarks.cases import Case, Layer
from benchmarks.method import ENGINE_TOKENS
from benchmarks.runner import problem_of

GROUP_SIZE = 8
LATENT = Layer(64, 1, 576, causal=False, head_size_v=512, latent=True)


@dataclass(frozen=True, kw_only=True)
class Phase:
    """The decode or the prefill of one kernel, on a layer with one KV head and no mask."""

    name: str
    case: Case
    """With no requests yet."""
    limits: Limits
    """They select the kernel."""
    blocks: int
    tile_queries: int
    tile_keys: int
    """That a block takes in one step."""
    shares_keys: bool
    """Whether work tiles usually read the same keys, as those of one prompt do."""
    present: dict[str, int]
    """Nanoseconds for a key tile, a work tile, a merge, and each KV split that it merges."""


def phases(card: Card, head_size: int, kv: str, kernel: str | None = None) -> list[Phase]:
    """Those of the family that serves this head size. Only the CUDA families have costs."""
    layer = LATENT if head_size == 576 else Layer(GROUP_SIZE, 1, head_size, causal=False)
    # A plan that shares prefixes divides the splits that it is allowed among a row's parts.
    case = Case(f"head-{head_size}/{kv}", layer, (), kv, share_prefixes=False)
    problem = problem_of(case)
    family = FAMILIES.get(support(card, problem, kernel).family or "")
    if not isinstance(family, CudaFamily):
        return []
    found = []
    for query_len in (1,) if layer.latent else (1, None):
        limits = Limits(requests=ENGINE_TOKENS, tokens=ENGINE_TOKENS, query_len=query_len)
        variant = family.variant(card, problem, limits)
        tiles, costs = variant.tiles, variant.costs
        label = f"{family.name}, {'decode-only' if query_len else 'any-batch'} kernel, {case.name}"
        common: dict[str, Any] = {
            "case": replace(case, kernel=family.name),
            "limits": limits,
            "blocks": min(card.multiprocessors * variant.blocks_per_sm, MOST_BLOCKS),
        }
        if tiles.decode_rows:
            decode = Phase(
                name=f"{label}, decode",
                tile_queries=1,
                tile_keys=tiles.decode_warps * tiles.decode_keys,
                shares_keys=False,
                present={
                    "key tile": costs.decode_step_cost,
                    "work tile": costs.decode_tile_cost,
                    "merge": costs.decode_merge_cost,
                    "split": costs.decode_split_cost,
                },
                **common,
            )
            found.append(decode)
        if tiles.prefill_rows and (query_len is None or not tiles.decode_rows):
            prefill = Phase(
                name=f"{label}, prefill costs" if query_len else f"{label}, prefill",
                tile_queries=query_len or tiles.prefill_rows // layer.q_heads,
                tile_keys=tiles.prefill_keys,
                shares_keys=query_len is None,
                present={
                    "key tile": costs.prefill_step_cost,
                    "work tile": costs.prefill_tile_cost,
                    "merge": costs.prefill_merge_cost,
                    "split": costs.prefill_shared_split_cost,
                },
                **common,
            )
            found.append(prefill)
    return found
