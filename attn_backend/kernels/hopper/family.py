"""What the family serves."""

from __future__ import annotations

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.decode import HEAD_SIZES
from attn_backend.kernels.cuda.family import CudaFamily, head_refusal
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.cuda.sources import Target, Variant
from attn_backend.kernels.hopper import variants, wide
from attn_backend.kernels.hopper.schedule import MappedSchedule
from attn_backend.spec import FP8, Card, Limits, Problem


class HopperFamily(CudaFamily):
    name = "hopper"

    def target(self, card: Card) -> Target:
        return variants.TARGET

    def variant(self, card: Card, problem: Problem, limits: Limits) -> Variant:
        if _sizes(problem) in wide.SIZES:
            return wide.variant(problem, limits)
        return variants.attention_variant(problem, limits)

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if _sizes(problem) in wide.SIZES:
            if cause := wide.refusal(problem):
                return cause
            problem = wide.folded(problem)
        else:
            step = 16 // problem.kv_dtype.itemsize  # Rows are copied 16 bytes at a time.
            if cause := head_refusal(problem, step, max(HEAD_SIZES), others=", or 512"):
                return cause
        if problem.alibi:
            return "it has no ALiBi"
        return super().refusal(card, problem)

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        """Only the prefill kernel does. The decode and MLA kernels convert q to 16 bits."""
        return problem.q_dtype == FP8 and _sizes(problem) not in wide.SIZES

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> CudaSchedule:
        variant = self.variant(describe(device), problem, limits)
        if _sizes(problem) in wide.SIZES:
            return wide.WideSchedule(wide.folded(problem), limits, device, variant)
        kind = MappedSchedule if variant.tiles.prefill_rows else CudaSchedule
        return kind(problem, limits, device, variant)


def _sizes(problem: Problem) -> tuple[int, int]:
    return problem.head_size, problem.value_size
