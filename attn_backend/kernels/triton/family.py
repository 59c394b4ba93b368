"""The family's entry points. Triton is imported only when one of them needs a kernel."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

import torch

from attn_backend.kernels.fallback import warn_slower_backward
from attn_backend.kernels.family import Schedule
from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.pytorch import TorchFamily
from attn_backend.kernels.triton.products import multiplies_in_fp8
from attn_backend.spec import CacheWrite, Card, Limits, Problem

NEEDED_CARD = "an AMD card, or an NVIDIA card from sm_70 on"
_LARGEST_BACKWARD_HEAD = 256


def runs_on(card: Card) -> bool:
    return card.vendor == "amd" or (card.vendor == "nvidia" and card.capability >= (7, 0))


class TritonFamily:
    name = "triton"

    def refusal(self, card: Card, problem: Problem) -> str | None:
        return None if _has_triton() else "it needs Triton 3.6 or later (pip install triton)"

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        return multiplies_in_fp8(card, problem)

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> Schedule:
        from attn_backend.kernels.triton.schedule import TritonSchedule

        return TritonSchedule(problem, limits, device)

    def backward(self, card: Card, problem: Problem) -> Backward:
        """The CUDA families use this one too, so the card may be one that Triton lacks."""
        cause = self.refusal(card, problem) if runs_on(card) else f"it needs {NEEDED_CARD}"
        if (size := max(problem.head_size, problem.value_size)) > _LARGEST_BACKWARD_HEAD:
            cause = f"it takes heads of at most {_LARGEST_BACKWARD_HEAD}, not {size}"
        if cause is not None:
            warn_slower_backward("torch", "triton", cause)
            return TorchFamily().backward(card, problem)

        from attn_backend.kernels.triton.backward.run import backward

        return backward

    def write_cache(self, write: CacheWrite) -> None:
        from attn_backend.kernels.triton.cache_write import write_cache

        write_cache(write)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
