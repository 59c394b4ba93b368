"""What all CUDA families have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.planner import RUN_KEYS
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.cuda.variant import LARGEST_GROUP, TYPES, Target, Variant
from attn_backend.kernels.cuda.write_cache import CacheWriter
from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.triton import TritonFamily
from attn_backend.kv import PAGED
from attn_backend.spec import FP8, CacheWrite, Card, Limits, Problem


class CudaFamily(ABC):
    name: str

    def __init__(self) -> None:
        self._cache_writer = CacheWriter(self.target)

    @abstractmethod
    def target(self, card: Card) -> Target:
        """What to build for `card`."""

    @abstractmethod
    def variant(self, card: Card, problem: Problem, limits: Limits) -> Variant:
        """The attention kernel. Choosing it needs no GPU."""

    @abstractmethod
    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        """Whether its prefill multiplies Q K in FP8."""

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if problem.q_dtype == torch.float32:
            return "it takes 16-bit or FP8 queries, not float32"
        if problem.key_format.dtype not in TYPES:
            return f"it does not read {problem.kv_format or problem.kv_dtype}"
        if problem.key_source == PAGED and (problem.page_size or 0) % RUN_KEYS:
            return f"it takes pages that are multiples of {RUN_KEYS}, not {problem.page_size}"
        if problem.group_size > LARGEST_GROUP:
            return f"it takes at most {LARGEST_GROUP} query heads per KV head"
        if problem.out_dtype.itemsize == 1 and (
            problem.out_dtype != FP8 or problem.value_size % 16
        ):
            return f"its FP8 output is {FP8}, for heads that are multiples of 16"
        if not problem.aligned and problem.compact:
            return "it needs the cache laid out as by new_cache, and q's rows on 16-byte boundaries"
        if not problem.aligned:
            return "it needs every row to start on a 16-byte boundary"
        return None

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> CudaSchedule:
        return CudaSchedule(
            problem, limits, device, self.variant(describe(device), problem, limits)
        )

    def backward(self, card: Card, problem: Problem) -> Backward:
        return TritonFamily().backward(card, problem)

    def write_cache(self, write: CacheWrite) -> None:
        self._cache_writer.write(write)


def head_refusal(problem: Problem, step: int, largest: int, others: str = "") -> str | None:
    """Why a kernel for multiples of `step` cannot take K's or V's head. `others` names the rest."""
    for size in (problem.head_size, problem.value_size):
        if size % step or size > largest:
            taken = f"multiples of {step} up to {largest}{others}"
            return f"it takes heads that are {taken}, not {size}"
    return None
