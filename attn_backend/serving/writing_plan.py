"""A plan whose attention launch also stores the step's new tokens, which saves a launch a layer."""

from __future__ import annotations

import torch

from attn_backend.kernels.family import WritingSchedule
from attn_backend.plan import Plan
from attn_backend.spec import CacheWrite, Scoring


class WritingPlan(Plan):
    """It counts on two things that engines do, and that the API's callers do not promise.

    Each query's slot is its own place in its request's pages. And two requests hold the same page
    only if it is full by the end of the step, and then at the same column of the block table.
    """

    _writer: WritingSchedule | None = None

    def take_over_writes(self) -> None:
        """If the kernel can. Call it before the first `update`."""
        if isinstance(self._schedule, WritingSchedule) and self._schedule.take_over_writes():
            self._writer = self._schedule

    @property
    def writes(self) -> bool:
        return self._writer is not None

    def write_and_run(
        self, write: CacheWrite, q: torch.Tensor, scoring: Scoring, *, out: torch.Tensor
    ) -> None:
        assert self._writer is not None
        self._writer.write_in_next_run(write)
        self.run(q, write.key_cache, write.value_cache, scoring, out=out)
