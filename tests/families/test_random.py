"""Seeded random problems against the float64 reference."""

import pytest
import torch

from attn_backend.spec import FP8
from attn_backend.verify.draw import Variant, draw
from tests.targets import TARGETS, TRITON, interpreted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# Each costs a tuned family a compile, so only the common dtypes get every size.
VARIANTS = [
    *(
        Variant(dtype, dtype, head_size, rows)
        for dtype in (BF16, FP8)
        for head_size in (64, 128, 256)
        for rows in (8, 16, 32, None)
        if (head_size, rows) != (256, 32)
    ),
    Variant(BF16, BF16, 64, large_groups=True),
    Variant(BF16, BF16, 128, large_groups=True),
    Variant(BF16, BF16, 256, large_groups=True),
    Variant(FP8, FP8, 128, large_groups=True),
    Variant(FP16, FP16, 64, 8),
    Variant(FP16, FP16, 64, large_groups=True),
    Variant(FP16, FP16, 128, 32),
    Variant(FP16, FP16, 128),
    Variant(FP16, FP16, 256, 16),
    Variant(BF16, FP8, 64, 8),
    Variant(BF16, FP8, 64),
    Variant(BF16, FP8, 128, 16),
    Variant(BF16, FP8, 128),
    Variant(BF16, FP8, 256, 8),
    Variant(FP16, FP8, 128, 32),
    Variant(FP16, FP8, 256),
    Variant(BF16, BF16, 64, 8, small_window=True),
    Variant(BF16, BF16, 64, 32, small_window=True),
    Variant(BF16, BF16, 64, small_window=True),
    Variant(BF16, BF16, 64, small_window=True, large_groups=True),
    Variant(BF16, BF16, 128, small_window=True),
    Variant(FP16, FP16, 256, small_window=True),
    Variant(FP8, FP8, 64, 8, small_window=True),
    Variant(FP8, FP8, 64, small_window=True),
    Variant(BF16, BF16, 256, 8, softcap=True),
    Variant(BF16, BF16, 128, softcap=True),
    Variant(FP8, FP8, 128, 16, softcap=True),
    Variant(FP8, FP8, 64, softcap=True),
    Variant(BF16, BF16, 64, 8, out_dtype=FP32),
    Variant(BF16, BF16, 128, out_dtype=FP32),
    Variant(FP8, FP8, 128, 8, out_dtype=FP32),
    Variant(FP8, FP8, 64, out_dtype=FP16),
    Variant(BF16, BF16, 64, batch_invariant=True),
    Variant(BF16, BF16, 64, small_window=True, batch_invariant=True),
    Variant(FP8, FP8, 128, batch_invariant=True),
]


def _draws():
    """A variant's seeds are adjacent, so that xdist tends to leave its compile to one worker."""
    for target in TARGETS:
        for number, variant in enumerate(VARIANTS):
            if target != TRITON or number % 5 == 0:  # Triton is slower to compile.
                for seed in range(number, number + (8 if target.on_gpu else 2)):
                    yield _draw(target, variant, seed)
    for number, variant in enumerate(VARIANTS):
        card = ("sm_80", "sm_90", "gfx950")[number % 3]
        yield _draw(interpreted(card, on_request=number % 7 != 0), variant, number)


def _draw(target, variant, seed):
    return pytest.param(target, variant, seed, marks=target.marks, id=f"{target}-{variant}-{seed}")


@pytest.mark.parametrize(("target", "variant", "seed"), list(_draws()))
def test_matches_the_reference(target, variant, seed):
    target.check(draw(variant, seed, target.device))
