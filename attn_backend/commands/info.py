"""`attn-backend info`."""

from __future__ import annotations

import torch

from attn_backend.commands.machine import devices, paged_layer, print_versions, title
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import families_on, support
from attn_backend.spec import FP8


def run() -> int:
    print_versions()
    for device in devices():
        card = describe(device)
        print(f"\n{title(device)}")
        for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16), ("FP8", FP8)):
            verdict = support(card, paged_layer(128, dtype))
            print(f"  {name}: {verdict.family or 'none'}")
            for family, cause in verdict.refusals.items():
                # Whether a family runs on the card at all does not depend on the dtype.
                if dtype == torch.float16 or family in families_on(card):
                    print(f"    not {family}: {cause}")
    return 0
