"""Indexed keys as the families see them: a padded batch, in which each request has one query."""

from __future__ import annotations

from dataclasses import replace

import torch

from attn_backend.kernels.family import Family, Schedule
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring


class IndexedSchedule:
    def __init__(
        self, family: Family, problem: Problem, limits: Limits, device: torch.device
    ) -> None:
        requests = min(limits.requests, limits.tokens)
        limits = replace(limits, requests=requests, tokens=requests, query_len=1)
        self._inner: Schedule = family.schedule(problem, limits, device)

    def update(self, batch: Batch) -> None:
        assert batch.indices is not None
        self._inner.update(replace(batch, padded_queries=1, padded_keys=batch.indices.shape[1]))

    def run(self, operands: Operands, scoring: Scoring) -> None:
        q, k, v, out, lse = operands
        by_request = None if lse is None else lse.T[..., None]
        self._inner.run(Operands(q[:, None], k, v, out[:, None], by_request), scoring)

    def saved_keys(self) -> None:
        return None
