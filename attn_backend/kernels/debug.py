"""Put the checks that must wait for the device in front of a family."""

from __future__ import annotations

import os

import torch

from attn_backend.kernels.family import Family, Schedule
from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.requests import (
    check_scales,
    check_storage,
    check_write_values,
    read_requests,
)
from attn_backend.spec import Batch, CacheWrite, Card, Limits, Operands, Problem, Scoring

DEBUG_VARIABLE = "ATTN_BACKEND_DEBUG"


def checked_if_asked(family: Family) -> Family:
    return _CheckedFamily(family) if is_debugging() else family


def reads_values(device: torch.device, family: str | None = None) -> bool:
    """Whether a call checks the values of its lengths, pages and scales."""
    return (device.type != "cuda" or family == "torch" or is_debugging()) and can_wait(device)


def can_wait(device: torch.device) -> bool:
    """Whether the host can read a value on `device` at this moment."""
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type != "meta"


def check_values(
    batch: Batch, problem: Problem, limits: Limits, operands: Operands, scoring: Scoring
) -> None:
    check_storage(read_requests(batch, problem, limits), batch, problem, operands)
    check_scales(scoring, batch)


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE) == "1"


class _CheckedFamily:
    def __init__(self, family: Family) -> None:
        self.name, self._family = family.name, family

    def refusal(self, card: Card, problem: Problem) -> str | None:
        return self._family.refusal(card, problem)

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        return self._family.multiplies_in_fp8(card, problem)

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> Schedule:
        inner = self._family.schedule(problem, limits, device)
        return _CheckedSchedule(inner, problem, limits, device)

    def backward(self, card: Card, problem: Problem) -> Backward:
        return self._family.backward(card, problem)

    def write_cache(self, write: CacheWrite) -> None:
        if can_wait(write.slots.device):
            check_write_values(write)
        self._family.write_cache(write)


class _CheckedSchedule:
    def __init__(
        self, inner: Schedule, problem: Problem, limits: Limits, device: torch.device
    ) -> None:
        self._inner, self._problem, self._limits, self._device = inner, problem, limits, device
        self._batch = Batch(requests=0)

    def update(self, batch: Batch) -> None:
        if can_wait(self._device):
            read_requests(batch, self._problem, self._limits)
        self._batch = batch
        self._inner.update(batch)

    def saved_keys(self) -> torch.Tensor | None:
        return self._inner.saved_keys()

    def run(self, operands: Operands, scoring: Scoring) -> None:
        if can_wait(self._device):
            # A replayed `update` does not pass through here, so the lengths are read again.
            check_values(self._batch, self._problem, self._limits, operands, scoring)
        self._inner.run(operands, scoring)
