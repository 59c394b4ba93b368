"""Plan once per step, run once per layer."""

from __future__ import annotations

import torch

from attn_backend.checks import ALIGNMENT, check_batch, check_limits, check_operands, check_scoring
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import select
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

_REMEMBERED_CALLS = 1024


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
        check_limits(problem, limits)
        self.problem = problem
        self.limits = limits
        self.device = torch.empty(0, device=device).device
        family = select(describe(self.device), problem, kernel)
        self.family = family.name
        self._schedule = family.schedule(problem, limits, self.device)
        self._batch: Batch | None = None
        self._extent: tuple[int, ...] | None = None
        self._checked_calls: set[tuple[object, ...]] = set()

    def update(self, batch: Batch) -> None:
        """Plan `batch`. Call it again whenever a length or the block table changes."""
        signature = _batch_signature(batch)
        if signature not in self._checked_calls:
            check_batch(batch, self.problem, self.limits, self.device)
            self._remember(signature)
        self._batch = None  # A family that raises must not leave the last batch in force.
        self._schedule.update(batch)
        self._batch = batch
        columns = 0 if batch.block_table is None else batch.block_table.shape[1]
        self._extent = (batch.requests, batch.padded_queries, batch.padded_keys, columns)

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
        operands = Operands(q, k, v, out, lse)
        if self._batch is None:
            raise RuntimeError("this plan holds no batch; call update() before run()")
        # Every layer of every step comes through here, so the checks run once per signature.
        # It holds all that they read.
        try:
            signature = (
                self._extent, scoring.signature,
                q.shape, q.stride(), q.dtype, q.device,
                k.shape, k.stride(), k.dtype, k.device,
                v.shape, v.stride(), v.dtype, v.device,
                out.shape, out.stride(), out.dtype, out.device,
                (q.data_ptr() | k.data_ptr() | v.data_ptr() | out.data_ptr()) % ALIGNMENT,
                self.problem.latent and k.data_ptr() == v.data_ptr(),
                None if lse is None else (lse.shape, lse.stride(), lse.dtype, lse.device),
            )  # fmt: skip
        except AttributeError:
            self._check_call(operands, scoring, self._batch)  # Names the argument at fault.
            raise
        if signature not in self._checked_calls:
            self._check_call(operands, scoring, self._batch)
            self._remember(signature)
        if q.numel():
            self._schedule.run(operands, scoring)

    def _remember(self, signature: tuple[object, ...]) -> None:
        if len(self._checked_calls) >= _REMEMBERED_CALLS:
            self._checked_calls.clear()
        self._checked_calls.add(signature)

    def _check_call(self, operands: Operands, scoring: Scoring, batch: Batch) -> None:
        check_operands(operands, batch, self.problem, self.limits, self.device)
        check_scoring(scoring, batch.requests, self.problem, self.device)


def _batch_signature(batch: Batch) -> tuple[object, ...]:
    """All that `check_batch` reads. With a value of an unusual type, it equals no other."""
    return tuple(
        (value.shape, value.stride(), value.dtype, value.device)
        if isinstance(value, torch.Tensor)
        else value
        if type(value) is int or value is None
        else object()
        for value in vars(batch).values()
    )
