"""An engine's settings, and the limits of the plans that they call for."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from attn_backend.kernels import scratch
from attn_backend.serving.savings import SavingsMeter
from attn_backend.serving.writing_plan import WritingPlan
from attn_backend.spec import Limits, Problem


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    device: torch.device
    max_requests: int
    max_tokens: int
    """Query rows of one step, padding included."""
    max_decode_query_len: int
    """Query rows of one decode: 1, or more with speculative tokens."""
    mixed_graphs: bool
    """Whether one full CUDA graph replays both decodes and prefills."""
    varlen_decode_graphs: bool
    """Whether a decode graph also replays shorter queries than it was captured with."""
    batch_invariant: bool
    scratch_owner: Hashable | None
    """Plans with the same owner share scratch. None if two of them may run at once."""
    share_prefixes: bool = False
    """Whether requests may hold the same pages, and should then read them together."""
    savings: SavingsMeter | None = None

    @property
    def mixed_limits(self) -> Limits:
        """Of a plan that takes any step."""
        return self._limits(query_len=None)

    @property
    def step_limits(self) -> list[Limits]:
        """The decode plans' limits by ascending `query_len`, then the mixed plan's.

        A step updates the first plan that covers its longest query, but a full CUDA graph runs the
        plan that it was captured with. So all the steps that one graph replays must choose the
        same plan, and a decode plan is left out if its bound would divide them.
        """
        if self.mixed_graphs or self.batch_invariant:
            return [self.mixed_limits]
        longest = self.max_decode_query_len
        decodes = [longest] if self.varlen_decode_graphs else sorted({1, longest})
        return [*map(self._limits, decodes), self.mixed_limits]

    def as_planned(self, problem: Problem) -> Problem:
        """A layer's problem as its plans pose it. Sharing would break batch invariance."""
        shares = self.share_prefixes and problem.page_size is not None
        return replace(problem, share_prefixes=shares and not problem.batch_invariant)

    def build_plan(self, problem: Problem, limits: Limits) -> WritingPlan:
        with scratch.shared_by(self.scratch_owner):
            return WritingPlan(self.as_planned(problem), limits, self.device)

    def _limits(self, query_len: int | None) -> Limits:
        # Even a step of few decodes may be padded to any captured size, or to another rank's.
        return Limits(requests=self.max_requests, tokens=self.max_tokens, query_len=query_len)
