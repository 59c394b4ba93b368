"""Plan once per step, run once per layer."""

from __future__ import annotations

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import select
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring


class Plan:
    """The work list of one step, shared by all layers that pose the same problem.

    Building a plan compiles its kernels and allocates its scratch. After that `update` and `run`
    are one launch each on the tuned families, allocate nothing and never wait for the device.
    Either can be captured in a CUDA graph, and a captured `run` serves whichever batch was planned
    last, as long as the block table stays at its address. Use a plan on one stream at a time.
    """

    def __init__(
        self,
        problem: Problem,
        limits: Limits,
        device: torch.device | str,
        *,
        kernel: str | None = None,
    ) -> None:
        self.problem = problem
        self.limits = limits
        self.device = torch.empty(0, device=device).device
        family = select(describe(self.device), problem, kernel)
        self.family = family.name
        self._schedule = family.schedule(problem, limits, self.device)

    def update(self, batch: Batch) -> None:
        """Plan `batch`. Call it again whenever a length or the block table changes."""
        self._schedule.update(batch)

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
        *,
        out: torch.Tensor,
        lse: torch.Tensor | None = None,
    ) -> None:
        """Attend into `out` and `lse`. Rows that belong to no request are left as they are."""
        self._schedule.run(Operands(q, k, v, out, lse), scoring)
