"""The family's entry points. Triton is imported only when one of them needs a kernel."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

import torch

from attn_backend.kernels.family import Schedule
from attn_backend.spec import CacheWrite, Card, Limits, Problem


class TritonFamily:
    name = "triton"

    def refusal(self, card: Card, problem: Problem) -> str | None:
        return None if _has_triton() else "it needs Triton 3.6 or later (pip install triton)"

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        return False

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> Schedule:
        from attn_backend.kernels.triton.schedule import TritonSchedule

        return TritonSchedule(problem, limits, device)

    def write_cache(self, write: CacheWrite) -> None:
        from attn_backend.kernels.triton.cache_write import write_cache

        write_cache(write)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
