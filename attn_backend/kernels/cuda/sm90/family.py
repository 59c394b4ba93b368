"""What the family serves."""

from __future__ import annotations

from dataclasses import replace

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.family import CudaFamily, head_refusal
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.cuda.sm80 import decode
from attn_backend.kernels.cuda.sm90 import backward, mla, prefill
from attn_backend.kernels.cuda.sm90.prefill_tuning import is_expanded
from attn_backend.kernels.cuda.sm90.schedule import TmaSchedule
from attn_backend.kernels.cuda.sm90.target import TARGET
from attn_backend.kernels.cuda.variant import Target, Variant
from attn_backend.kernels.fallback import warn_slower_backward
from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.sharing import can_share
from attn_backend.spec import FP8, Card, Limits, Problem

_SM_SHARED_BYTES = 228 * 1024


class HopperFamily(CudaFamily):
    name = "hopper"

    def target(self, card: Card) -> Target:
        return TARGET

    def variant(self, card: Card, problem: Problem, limits: Limits) -> Variant:
        if _sizes(problem) in mla.SIZES:
            return mla.variant(problem, limits)
        rows = decode.decode_only_rows(decode.pad(problem), limits)
        shares = can_share(problem, limits)
        if not rows or is_expanded(problem):
            return prefill.variant(problem, shares)
        most_bytes = _SM_SHARED_BYTES - 1024
        if shares:
            return prefill.variant(
                problem, shares, decode.decode_only_tiling(problem, rows, most_bytes)
            )
        return decode.variant(problem, rows, TARGET, most_bytes, _SM_SHARED_BYTES)

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if problem.compact and not decode.serves(replace(problem, alibi=False)):
            return "it takes a compact cache at heads of 64, 128 or 256, alike in k and v"
        if problem.indexed or _sizes(problem) in mla.SIZES:
            if cause := mla.refusal(problem):
                return cause
            problem = mla.folded(problem)
        else:
            step = 16 // problem.kv_dtype.itemsize  # Rows are copied 16 bytes at a time.
            if cause := head_refusal(problem, step, max(decode.HEAD_SIZES), others=", or 512"):
                return cause
        if problem.alibi:
            return "it has no ALiBi"
        return super().refusal(card, problem)

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        """The prefill and MLA kernels do. The decode kernel converts q to 16 bits."""
        if _sizes(problem) in mla.SIZES:
            return mla.multiplies_in_fp8(problem)
        return problem.q_dtype == FP8

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> CudaSchedule:
        variant = self.variant(describe(device), problem, limits)
        if _sizes(problem) in mla.SIZES:
            return mla.MlaSchedule(mla.folded(problem), limits, device, variant)
        kind = TmaSchedule if variant.tiles.prefill_rows else CudaSchedule
        return kind(problem, limits, device, variant)

    def backward(self, card: Card, problem: Problem) -> Backward:
        if (cause := backward.refusal(problem)) is None:
            return backward.backward
        warn_slower_backward("triton", "hopper", cause)
        return super().backward(card, problem)


def _sizes(problem: Problem) -> tuple[int, int]:
    return problem.head_size, problem.value_size
