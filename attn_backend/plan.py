"""Plan once per step, run once per layer."""

from __future__ import annotations

import torch

from attn_backend.checks import (
    ALIGNMENT,
    check_batch,
    check_limits,
    check_operands,
    check_record,
    check_scoring,
)
from attn_backend.kernels.cards import describe
from attn_backend.kernels.family import Schedule
from attn_backend.kernels.indexed import IndexedSchedule
from attn_backend.kernels.selection import select
from attn_backend.memo import Memo, signature
from attn_backend.modes import refuse_transforms, transforms_active
from attn_backend.overlap import byte_span, overlap
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

_Hazards = tuple[tuple[int, int, int, int], ...]
"""Pairs of an output and another operand, by their places in `Operands`, each with the open range
in which the distance between their addresses lets them overlap."""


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
        self._schedule: Schedule = _MetaSchedule()
        if self.device.type != "meta" and problem.indexed:
            self._schedule = IndexedSchedule(family, problem, limits, self.device)
        elif self.device.type != "meta":
            self._schedule = family.schedule(problem, limits, self.device)
        self._v_follows_k = problem.latent or problem.kv_format is not None
        self._batch: Batch | None = None
        self._extent: tuple[int, ...] | None = None
        self._checked_calls: Memo[_Hazards] = Memo()

    def update(self, batch: Batch) -> None:
        """Plan `batch`. Call it again whenever a length or the block table changes."""
        self._batch = None  # A refusal must not leave the last batch in force.
        check_record("batch", batch, Batch)
        if (key := signature(vars(batch).values())) not in self._checked_calls:
            check_batch(batch, self.problem, self.limits, self.device)
            self._checked_calls.keep(key, ())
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
            raise RuntimeError("this plan holds no batch; run() needs an update() that succeeded")
        if transforms_active():
            check_record("scoring", scoring, Scoring)
            refuse_transforms("Plan.run", **operands._asdict(), **vars(scoring))
        # Every layer of every step comes through here, so the checks run once per signature.
        # It holds all that they read.
        try:
            at = (
                q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(),
                0 if lse is None else lse.data_ptr(),
            )  # fmt: skip
            key = (
                self._extent, scoring.signature,
                q.shape, q.stride(), q.dtype, q.device,
                k.shape, k.stride(), k.dtype, k.device,
                v.shape, v.stride(), v.dtype, v.device,
                out.shape, out.stride(), out.dtype, out.device,
                (at[0] | at[1] | at[3]) % ALIGNMENT,
                at[2] - at[1] if self._v_follows_k else at[2] % ALIGNMENT,
                None if lse is None else (lse.shape, lse.stride(), lse.dtype, lse.device),
            )  # fmt: skip
        except (AttributeError, RuntimeError):
            self._check_call(operands, scoring, self._batch)  # Names the argument at fault.
            raise
        hazards = self._checked_calls.get(key)
        if hazards is None:
            self._check_call(operands, scoring, self._batch)
            hazards = self._checked_calls.keep(key, _hazards(operands))
        for output, other, least, most in hazards:
            if least < at[output] - at[other] < most:
                self._run_staged(operands, scoring)
                return
        if q.numel():
            self._schedule.run(operands, scoring)

    def saved_keys(self) -> torch.Tensor:
        """How many reads of a key, on each KV head, shared prefixes spare a `run` of this batch.

        It is an int64 scalar on the plan's device, so asking for it does not wait.
        """
        if self._batch is None:
            raise RuntimeError("this plan holds no batch; saved_keys() needs an update() first")
        count = self._schedule.saved_keys()
        if count is None:
            return torch.zeros((), dtype=torch.int64, device=self.device)
        return count.clone()

    @torch.no_grad()
    def _run_staged(self, operands: Operands, scoring: Scoring) -> None:
        """Blocks read while others write, so an output that overlaps an input goes by a copy."""
        q, k, v, out, lse = staged = operands
        if lse is not None and overlap(out, lse):
            raise ValueError("out and lse share memory; give each its own")
        if any(overlap(out, x) for x in (q, k, v)):
            columns = out.shape[-1]
            aligned_rows = out.new_empty((*out.shape[:-1], columns + -columns % ALIGNMENT))
            staged = staged._replace(out=aligned_rows[..., :columns].copy_(out))
        if lse is not None and any(overlap(lse, x) for x in (q, k, v)):
            staged = staged._replace(lse=lse.clone())
        self._schedule.run(staged, scoring)
        for output, result in zip(operands[3:], staged[3:], strict=True):
            if output is not None and result is not None and result is not output:
                output.copy_(result)

    def _check_call(self, operands: Operands, scoring: Scoring, batch: Batch) -> None:
        check_operands(operands, batch, self.problem, self.limits, self.device)
        check_scoring(scoring, batch.requests, self.problem, self.device)


class _MetaSchedule:
    """Meta tensors have shapes to check, and no values to attend to."""

    def update(self, batch: Batch) -> None:
        pass

    def run(self, operands: Operands, scoring: Scoring) -> None:
        pass

    def saved_keys(self) -> None:
        return None


def _hazards(operands: Operands) -> _Hazards:
    spans = [0 if x is None else byte_span(x) for x in operands]
    return tuple(
        (output, other, -spans[output], spans[other])
        for output in (3, 4)
        for other in range(output)
        if spans[output] and spans[other]
    )
