"""Batches whose plans are known beforehand, and the costs that explain their times.

A launch lasts as long as its busiest block:

    launch + work tiles * (work tile + key tiles * key tile) + merge + splits * split

A key tile has two costs. One holds while most blocks are idle, and the other while all of them
draw on the memory and on the card's power.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from attn_backend.spec import Limits
from benchmarks.cases import Case, Request
from benchmarks.costs.phases import Phase

TERMS = ("launch", "key tile", "key tile, all busy", "work tile", "merge", "split")
FEW_TILES = 4


@dataclass(frozen=True, kw_only=True)
class Shape:
    work_tiles: int
    """Of the batch. They are all alike."""
    key_tiles: int
    """Of each work tile."""
    counts: dict[str, int]
    """How often the busiest block pays each of TERMS."""
    splits: int = 1

    def case(self, phase: Phase) -> Case:
        keys = self.key_tiles * phase.tile_keys
        requests: tuple[Request, ...]
        if phase.shares_keys:
            requests = (Request(self.work_tiles * phase.tile_queries, keys),)
        else:
            requests = (Request(phase.tile_queries, keys),) * self.work_tiles
        return replace(phase.case, requests=requests)

    def limits(self, phase: Phase) -> Limits:
        """The planner keeps one of the splits that it is allowed in reserve."""
        tokens = max(phase.limits.tokens, self.work_tiles * phase.tile_queries)
        return replace(phase.limits, tokens=tokens, splits=self.splits + (self.splits > 1))


def shapes(phase: Phase) -> list[Shape]:
    once = {"launch": 1, "work tile": 1}
    few = [
        Shape(work_tiles=FEW_TILES, key_tiles=length, counts=once | {"key tile": length})
        for length in (8, 16, 32)
    ]
    busy = [
        Shape(
            work_tiles=each * phase.blocks,
            key_tiles=length,
            counts={"launch": 1, "work tile": each, "key tile, all busy": each * length},
        )
        for each, length in product((1, 2, 4), (8, 24))
    ]
    # The planner counts a work tile's own cost as this many key tiles when it places the splits.
    cost = phase.present
    overhead = math.ceil(cost["work tile"] / cost["key tile"])
    split = []
    for splits, stretch in product((4, 8, 12, 16), (1, 2)):
        # Long enough that the planner takes all the splits that it is allowed.
        worthwhile = max(1.5 * splits * cost["split"], 3 * cost["merge"] / splits)
        length = stretch * max(4, overhead + 1, math.ceil(worthwhile / cost["key tile"]))
        counts = once | {"key tile": length, "merge": 1, "split": splits}
        key_tiles = splits * length - overhead
        split.append(Shape(work_tiles=1, key_tiles=key_tiles, splits=splits, counts=counts))
    return few + busy + split


def fit(batches: Sequence[Shape], nanoseconds: Sequence[float]) -> tuple[dict[str, float], float]:
    """Each term's cost by least squares on the relative errors, and the largest error left."""
    counts = [[shape.counts.get(term, 0) for term in TERMS] for shape in batches]
    times = torch.tensor(nanoseconds, dtype=torch.float64)[:, None]
    shares = torch.tensor(counts, dtype=torch.float64) / times
    costs = torch.linalg.lstsq(shares, torch.ones_like(times), driver="gelsd").solution[:, 0]
    return dict(zip(TERMS, costs.tolist(), strict=True)), float((shares @ costs - 1).abs().max())
