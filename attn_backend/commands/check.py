"""`attn-backend check`."""

from __future__ import annotations

import torch

from attn_backend.commands.machine import devices, paged_layer, print_versions, title
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import families_on, support
from attn_backend.spec import FP8, Problem
from attn_backend.verify.draw import Variant, draw
from attn_backend.verify.inputs import build
from attn_backend.verify.timing import timings
from attn_backend.verify.verdict import faults

_SEEDS = 4


def run() -> int:
    print_versions()
    failed = False
    # Cards of one model run the same code, so one of each is enough.
    for card, device in {describe(device): device for device in reversed(devices())}.items():
        for place, family in enumerate(families_on(card)):
            print(f"\n{family} on {title(device)}")
            layers = (paged_layer(128, dtype) for dtype in (torch.bfloat16, torch.float16))
            for layer in layers:
                if not (cause := support(card, layer, family).refusals.get(family)):
                    failed |= not _check_family(family, device, layer, first_choice=place == 0)
                    break
            else:
                print(f"  not usable: {cause}")
    print("\nSome results are wrong." if failed else "\nAll results match the reference.")
    return int(failed)


def _check_family(family: str, device: torch.device, layer: Problem, *, first_choice: bool) -> bool:
    """Each variant costs a compile, so the families that a card seldom uses get fewer."""
    right = True
    variants = _checked(layer.q_dtype)
    for variant in variants if first_choice else variants[:2]:
        found = []
        for seed in range(_SEEDS):
            inputs = build(draw(variant, seed, device), device)
            if lines := faults(inputs, *inputs.attend(family), family):
                found += [*lines, repr(inputs.case)]
        print(f"  {variant!s:<44}{'FAILED' if found else 'ok'}", *found, sep="\n    ")
        right &= not found
    if first_choice:
        for line in timings(layer, family, device):
            print(f"  {line}")
    return right


def _checked(half: torch.dtype) -> list[Variant]:
    return [
        Variant(half, half, 128),
        Variant(half, FP8, 128, decode_rows=16),
        Variant(half, half, 64, decode_rows=8, small_window=True),
        Variant(torch.float16, torch.float16, 256, decode_rows=16),
        Variant(FP8, FP8, 64),
    ]
