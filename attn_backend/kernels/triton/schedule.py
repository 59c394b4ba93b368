"""A plan on the `triton` family: one launch plans, one attends, and one merges KV splits."""

from __future__ import annotations

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.sharing import can_share
from attn_backend.kernels.triton import arguments, launch, sharing, variants
from attn_backend.kernels.triton.kv import finder_for
from attn_backend.kernels.triton.records import (
    Allotment,
    Request,
    SharedWork,
    Sharing,
    Softmax,
    SplitTile,
    Splitting,
    WorkList,
    WorkTile,
)
from attn_backend.kernels.triton.tuning import Tiling, tune, with_gathered_tiles
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

_MOST_SPLITS = 128  # One block reads all of a row's splits, so more would slow the merge.
_WAVES = 4
"""The grid has this many times the blocks that fill the card. More would even out long and short
work tiles better, but takes longer to launch."""


class TritonSchedule:
    def __init__(self, problem: Problem, limits: Limits, device: torch.device) -> None:
        card = describe(device)
        tiling = tune(card, problem, limits)
        splitting = _splitting(problem, limits, tiling)
        # The merge of KV splits sums the parts too, so sharing never adds a launch.
        self._merges = splitting.most_splits > 1
        if self._merges and can_share(problem, limits):
            tiling = with_gathered_tiles(card, problem, tiling)
        self._problem = problem
        self._geometry = arguments.geometry(problem, tiling.keys if problem.batch_invariant else 1)
        self._finder = finder_for(problem.key_source)
        self._batch = Batch(requests=0)

        slots = splitting.slots if self._merges else 0
        partial_rows = slots * problem.kv_heads * tiling.rows
        self._sharing: tuple[Sharing, SharedWork] | tuple[()] = ()
        self._saved_keys: torch.Tensor | None = None
        if tiling.gathered_rows:
            rules = sharing.limits_and_costs(problem, limits, tiling, splitting)
            tables = SharedWork(*_allocate(device, *sharing.table_words(limits, splitting, rules)))
            self._sharing = (rules, SharedWork(*map(arguments.address, tables)))
            self._saved_keys = tables.saved_keys.view(torch.int64)[0]
            partial_rows += sharing.part_rows(problem, tiling, splitting, rules)
            if limits.splits:  # It bounds all of a row's parts together.
                most_splits = min(splitting.most_splits, limits.splits // (1 + rules.depth))
                splitting = splitting._replace(most_splits=most_splits)
        self._splitting = splitting

        work = WorkList(
            counts=2,
            requests=limits.requests * len(Request._fields),
            tiles=splitting.work_tiles * len(WorkTile._fields),
            slots=slots * len(SplitTile._fields),
            allotments=limits.requests * len(Allotment._fields),
            owners=splitting.work_tiles,
        )
        partials = Softmax(partial_rows, partial_rows, partial_rows * tiling.value_columns)
        self._memory = _allocate(device, *work, *partials)
        addresses = [part.data_ptr() for part in self._memory]
        self._work = WorkList(*addresses[: len(work)])
        self._partials = Softmax(*addresses[len(work) :])

        planner = variants.SHARING_PLANNER if self._sharing else variants.PLANNER
        self._planner = launch.load(planner, device)
        self._attention = launch.load(variants.attention_source(card, problem, tiling), device)
        self._grid = (min(splitting.work_tiles * problem.kv_heads, _WAVES * tiling.blocks), 1)
        self._merge = launch.load(variants.merge_source(problem, tiling), device)
        # A split tile has two slots or more, so no block gets more than twice MERGE_ROWS rows.
        self._merge_grid = (slots * problem.kv_heads, tiling.rows // (4 * variants.MERGE_ROWS))

    def update(self, batch: Batch) -> None:
        self._batch = batch
        lengths = arguments.lengths(batch, self._finder.key_room(batch, self._problem))
        prefixes = (
            (self._finder.arguments(batch, self._problem, 0), *self._sharing)
            if self._sharing
            else ()
        )
        self._planner.launch(
            (1, 1), lengths, self._geometry, self._splitting, self._work, *prefixes
        )

    def saved_keys(self) -> torch.Tensor | None:
        return self._saved_keys

    def run(self, operands: Operands, scoring: Scoring) -> None:
        q, k, v = map(arguments.tokens, operands[:3])
        logits = arguments.logits(scoring, self._problem.softcap)
        common = (arguments.results(operands, scoring), self._geometry, self._work, self._partials)
        source = self._finder.arguments(self._batch, self._problem, operands.k.shape[:-2].numel())
        self._attention.launch(self._grid, q, k, v, source, logits, *common, *self._sharing)
        if self._merges:
            self._merge.launch(self._merge_grid, *common, *self._sharing)


def _splitting(problem: Problem, limits: Limits, tiling: Tiling) -> Splitting:
    span = sum(problem.reach) + (tiling.rows - 1) // problem.group_size + 2
    slots = tiling.blocks // problem.kv_heads
    most_splits = min(
        1 if problem.batch_invariant else limits.splits or _MOST_SPLITS,
        min(span, limits.key_len or span) // tiling.least_split_keys,
        slots,
        _MOST_SPLITS,
    )
    tiles = limits.requests + limits.tokens * problem.group_size // tiling.rows
    return Splitting(
        tile_rows=tiling.rows,
        tile_span=span,
        step_keys=tiling.keys,
        least_keys=tiling.least_split_keys,
        most_splits=max(most_splits, 1),
        slots=max(slots, 1),
        work_tiles=tiles + (slots if most_splits > 1 else 0),
    )


def _allocate(device: torch.device, *words: int) -> list[torch.Tensor]:
    """The pieces of one allocation, which lasts as long as any of them. Sizes count 4 bytes."""
    sizes = [size + -size % 64 for size in words]
    return list(torch.empty(sum(sizes), dtype=torch.int32, device=device).split(sizes))
