"""Heads that hopper pads to the width of its tiles."""

from dataclasses import replace

import pytest
import torch

from attn_backend.spec import FP8
from attn_backend.verify.draw import Variant, draw
from tests.families import test_cache_write as cache_write
from tests.targets import EMULATED, TUNED, on

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HOPPERS = [target for target in (*TUNED, *EMULATED) if target.family == "hopper"]

# With the size of V's heads. The first two run by default.
SHAPES = [
    (Variant(BF16, BF16, 80), 80),
    (Variant(BF16, FP8, 48, 8), 16),
    (Variant(BF16, BF16, 80, 8), 80),
    (Variant(BF16, BF16, 96, large_groups=True), 96),
    (Variant(FP8, FP8, 80), 80),
    (Variant(FP8, FP8, 96, 32), 96),
    (Variant(BF16, FP8, 112, small_window=True), 112),
    (Variant(FP16, FP16, 72, out_dtype=FP32), 72),
    (Variant(FP16, FP16, 120, 16, softcap=True), 120),
    (Variant(BF16, BF16, 32, batch_invariant=True), 32),
    (Variant(BF16, BF16, 8), 8),
    (Variant(FP8, FP8, 16), 48),
    (Variant(BF16, BF16, 96), 64),
    (Variant(BF16, BF16, 192), 192),
    (Variant(FP8, FP8, 192), 192),
    (Variant(BF16, FP8, 144), 160),
    (Variant(FP16, FP16, 136), 128),
    (Variant(BF16, BF16, 160, 16), 200),
    (Variant(FP16, FP8, 32), 256),
    (Variant(FP8, FP8, 256, 8), 48),
]
SEEDS = range(4)  # One for each kind of batch.


def _draws():
    for target in HOPPERS:
        for number, (variant, value_size) in enumerate(SHAPES):
            marks = replace(target, on_request=False).marks if number < 2 else target.marks
            for seed in (number + offset for offset in SEEDS):
                name = f"{target}-{variant}-dv{value_size}-{seed}"
                yield pytest.param(target, variant, value_size, seed, marks=marks, id=name)


@pytest.mark.parametrize(("target", "variant", "value_size", "seed"), list(_draws()))
def test_matches_the_reference(target, variant, value_size, seed):
    target.check(replace(draw(variant, seed, target.device), value_size=value_size))


@on(HOPPERS)
def test_the_cache_write_takes_a_head_of_72(target):
    cache_write.test_tokens_reach_their_slots_and_nothing_else_changes(
        target, BF16, BF16, None, 16, 72, "side_by_side"
    )
