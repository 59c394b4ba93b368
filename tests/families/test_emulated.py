"""A quick pass over every CUDA family in the emulator. `-m exhaustive` runs the whole suite there.

Nearly all of the time goes to g++, so there are few variants and several cases for each.
"""

from dataclasses import replace

import pytest
import torch

from attn_backend.spec import FP8
from attn_backend.verify.draw import Variant, draw
from tests.families import test_cache_write as cache_write
from tests.families import test_extreme_inputs as extreme_inputs
from tests.targets import CUDA_FAMILIES, cards_of, emulated, on

BF16, FP16 = torch.bfloat16, torch.float16
VARIANTS = [
    Variant(BF16, BF16, 128),
    Variant(FP8, FP8, 64, large_groups=True, small_window=True, softcap=True),
]
# The other families have one entry for all batches.
DECODE_VARIANTS = {
    "hopper": [Variant(FP16, FP8, 128, 16), Variant(BF16, BF16, 64, 8, small_window=True)],
    "ampere": [Variant(BF16, FP8, 64, 8)],
}
SEEDS = range(4)  # One for each kind of batch.


def _draws():
    for family in CUDA_FAMILIES:
        # Any family can be forced on sm_90, whose shared memory does not start at address 0.
        cards = [cards_of(family)[0], "sm_90"]
        for number, variant in enumerate(VARIANTS + DECODE_VARIANTS.get(family, [])):
            target = emulated(family, cards[number % len(cards)])
            # The generic kernel keeps an FP8 variant without this one, which is slow to build.
            spare = variant.q_dtype == FP8 and family != "hopper"
            target = replace(target, on_request=spare)
            for seed in (number + offset for offset in SEEDS):
                name = f"{target}-{variant}-{seed}"
                yield pytest.param(target, variant, seed, marks=target.marks, id=name)


@pytest.mark.parametrize(("target", "variant", "seed"), list(_draws()))
def test_matches_the_reference(target, variant, seed):
    target.check(draw(variant, seed, target.device))


@on([emulated(family, cards_of(family)[0]) for family in CUDA_FAMILIES])
def test_the_cache_write_quantises_into_the_right_slots(target):
    cache_write.test_fp8_rounds_every_16_bit_value_to_the_nearest(target, FP16)
    cache_write.test_tokens_reach_their_slots_and_nothing_else_changes(
        target, FP16, FP8, (cache_write.HEADS,), 48, 128, "side_by_side"
    )


@on([emulated("hopper", "sm_90")])
def test_float16_weights_stay_finite_in_every_octave(target):
    extreme_inputs.test_logits_of_every_octave_weigh_the_same(target, "decode", (FP16, FP16), 1)
