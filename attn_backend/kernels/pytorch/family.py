"""The family's entry points. They read lengths on the host, so on a GPU they wait for it."""

from __future__ import annotations

import torch

from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.pytorch.attend import attend
from attn_backend.kernels.pytorch.backward import backward
from attn_backend.kernels.pytorch.cache import write_cache
from attn_backend.kernels.pytorch.tiles import TileGroup, cut_tiles
from attn_backend.kernels.requests import Request, check_scales, check_storage, read_requests
from attn_backend.spec import (
    Batch,
    CacheWrite,
    Card,
    Limits,
    Operands,
    Problem,
    Scoring,
)


class TorchSchedule:
    def __init__(self, problem: Problem, limits: Limits, device: torch.device) -> None:
        self._problem = problem
        self._limits = limits
        self._device = device
        self._batch = Batch(requests=0)
        self._requests: list[Request] = []
        self._groups: list[TileGroup] = []

    def update(self, batch: Batch) -> None:
        self._batch = batch
        self._requests = read_requests(batch, self._problem, self._limits)
        self._groups = cut_tiles(self._requests, self._problem, self._device)

    def saved_keys(self) -> None:
        return None

    def run(self, operands: Operands, scoring: Scoring) -> None:
        check_storage(self._requests, self._batch, self._problem, operands)
        check_scales(scoring, self._batch)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for group in self._groups:
                attend(group, self._batch, self._problem, operands, scoring)


class TorchFamily:
    name = "torch"

    def refusal(self, card: Card, problem: Problem) -> str | None:
        return None

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        return False

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> TorchSchedule:
        return TorchSchedule(problem, limits, device)

    def backward(self, card: Card, problem: Problem) -> Backward:
        return backward

    def write_cache(self, write: CacheWrite) -> None:
        write_cache(write)
