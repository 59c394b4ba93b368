"""Which FP8 a card has. This needs no Triton."""

from __future__ import annotations

from attn_backend.kv import FP8_E4M3, FP8_E4M3_FNUZ, CacheFormat
from attn_backend.spec import Card, Problem

_LEAST_FP8_COLUMNS = 32


def native_fp8(card: Card) -> CacheFormat | None:
    if card.vendor == "amd":
        return {"gfx942": FP8_E4M3_FNUZ, "gfx950": FP8_E4M3}.get(card.gfx)
    return FP8_E4M3 if card.capability >= (8, 9) else None


def multiplies_in_fp8(card: Card, problem: Problem) -> bool:
    """Whether Q K takes the FP8 matrix cores. Those of NVIDIA are left to the CUDA families."""
    all_fp8 = problem.q_dtype == problem.kv_dtype and problem.key_format == native_fp8(card)
    return card.vendor == "amd" and all_fp8 and problem.head_size >= _LEAST_FP8_COLUMNS
