"""Keep the plans of single calls, since building one takes ten times as long as running it.

Only the default stream's are kept. Graphs are warmed up and captured on other streams, where memory
may come from a pool that expects it back, and where a launch outlives the call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary, ref

import torch

from attn_backend.jit.recording import current
from attn_backend.kernels import scratch
from attn_backend.kernels.debug import is_debugging
from attn_backend.kernels.selection import forced_family
from attn_backend.memo import Memo
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

_MOST_CALLS = 32  # A thread's plans share their scratch, so each holds little of its own.

BeforeRun = Callable[[Plan], None]


class Call(NamedTuple):
    operands: Operands
    problem: Problem
    limits: Limits
    batch: Batch
    scoring: Scoring
    kind: Hashable | None = None
    """The same for calls that pass the same checks."""
    has_lengths: bool = True
    """Whether the batch may have tensors."""


class _CallPlan(Plan):
    def check_and_run(self, call: Call, before_run: BeforeRun | None) -> None:
        self.update(call.batch)
        if before_run is not None:
            self._check_call(call.operands, call.scoring, call.batch)
            before_run(self)
        q, k, v, out, lse = call.operands
        self.run(q, k, v, call.scoring, out=out, lse=lse)

    def run_again(self, call: Call, before_run: BeforeRun | None) -> None:
        """A batch stays planned only if it has no tensors, whose values change."""
        is_planned = call.batch is self._batch
        if not is_planned:
            self._batch = None
            self._schedule.update(call.batch)
            self._batch = None if call.has_lengths else call.batch
        if current.recording and (is_planned or call.has_lengths):
            current.recording.ready = partial(_is_ready, ref(self), self._batch)
        if before_run is not None:
            before_run(self)
        self._schedule.run(call.operands, call.scoring)


def _is_ready(kept: ref[_CallPlan], batch: Batch | None) -> bool:
    """For a replay that needs `batch` planned, or else plans a batch of its own."""
    if (plan := kept()) is None:
        return False
    if batch is None:
        plan._batch = None
    return plan._batch is batch


class _Kept(threading.local):
    def __init__(self) -> None:
        self.by_kind: Memo[_CallPlan] = Memo(_MOST_CALLS)
        self.by_problem: WeakValueDictionary[Hashable, _CallPlan] = WeakValueDictionary()


_kept = _Kept()


def run(call: Call, kernel: str | None, own_output: bool, before_run: BeforeRun | None) -> None:
    """`before_run` is called once the arguments have passed.

    With `own_output`, the output was allocated for this call, and so overlaps nothing.
    """
    device = call.operands.q.device
    if not may_keep(device):
        _CallPlan(call.problem, call.limits, device, kernel=kernel).check_and_run(call, before_run)
        return
    settings = (forced_family(kernel), is_debugging())
    if own_output and (plan := _kept.by_kind.get((call.kind, settings))):
        plan.run_again(call, before_run)
        return

    key = (call.problem, call.limits, device, settings)
    if (plan := _kept.by_problem.get(key)) is None:
        with scratch.shared_by((__name__, threading.get_ident())):
            plan = _kept.by_problem[key] = _CallPlan(
                call.problem, call.limits, device, kernel=kernel
            )
    plan.check_and_run(call, before_run)
    if call.kind is not None and call.operands.q.numel():
        _kept.by_kind.keep((call.kind, settings), plan)


def may_keep(device: torch.device) -> bool:
    """Whether memory that is allocated now may serve later calls."""
    return device.type == "cuda" and not torch._C._cuda_getCurrentRawStream(device.index)
