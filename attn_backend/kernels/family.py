"""What every kernel family provides. Arguments reach a family already validated."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import torch

from attn_backend.kernels.gradients import Backward
from attn_backend.spec import Batch, CacheWrite, Card, Limits, Operands, Problem, Scoring


class Schedule(Protocol):
    """A family's side of a plan: its compiled kernels, work list and scratch."""

    def update(self, batch: Batch) -> None:
        """Plan `batch` on the current stream."""

    def run(self, operands: Operands, scoring: Scoring) -> None:
        """Attend over the batch that was planned last."""

    def saved_keys(self) -> torch.Tensor | None:
        """Where the planner counts the key reads that shared prefixes spare, if it does."""


@runtime_checkable
class WritingSchedule(Protocol):
    """A schedule whose kernel may be able to store a step's new tokens itself."""

    def take_over_writes(self) -> bool:
        """Whether it can. If so, it plans for that from the next `update` on."""

    def write_in_next_run(self, write: CacheWrite) -> None:
        """The tokens must be that run's queries' own, and the caches and descales its own."""


class Family(Protocol):
    name: str

    def refusal(self, card: Card, problem: Problem) -> str | None:
        """Why this family cannot serve `problem` on `card`; None if it can."""

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        """Whether some kernel for `problem` multiplies Q K in FP8, so that an FP8 q saves time."""

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> Schedule:
        """Compile and allocate all that `update` and `run` will need."""

    def backward(self, card: Card, problem: Problem) -> Backward:
        """The backward pass. A family that falls back on a slower one says so in the log."""

    def write_cache(self, write: CacheWrite) -> None:
        """Store new tokens. The first call for a pair of dtypes compiles, even with no tokens."""
