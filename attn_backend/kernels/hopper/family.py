"""What the family serves."""

from __future__ import annotations

from attn_backend.kernels.cuda.decode import HEAD_SIZES
from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.cuda.sources import Target, Variant
from attn_backend.kernels.hopper import variants
from attn_backend.kernels.hopper.schedule import MixedSchedule
from attn_backend.spec import Card, Limits, Problem


class HopperFamily(CudaFamily):
    name = "hopper"

    def target(self, card: Card) -> Target:
        return variants.TARGET

    def variant(self, card: Card, problem: Problem, limits: Limits) -> Variant:
        return variants.attention_variant(problem, limits)

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if problem.head_size not in HEAD_SIZES:
            return f"it takes heads of 64, 128 or 256, not {problem.head_size}"
        if problem.value_size != problem.head_size:
            return f"it needs V's heads as large as K's {problem.head_size}"
        if problem.alibi:
            return "it has no ALiBi"
        return super().refusal(card, problem)

    def _schedule_type(self, variant: Variant) -> type[CudaSchedule]:
        return MixedSchedule if variant.tiles.prefill_rows else CudaSchedule
