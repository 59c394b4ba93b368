"""Describe a torch device as a `Card`."""

from __future__ import annotations

from functools import cache

import torch

from attn_backend.jit import rehearsal
from attn_backend.spec import Card


@cache
def describe(device: torch.device) -> Card:
    """`device` must carry its index if it is a GPU."""
    if rehearsal.current:
        return rehearsal.current.card
    if device.type != "cuda":
        return Card(vendor="cpu", name=device.type)
    properties = torch.cuda.get_device_properties(device)
    return Card(
        vendor="amd" if torch.version.hip else "nvidia",
        name=properties.name,
        capability=(properties.major, properties.minor),
        gfx=properties.gcnArchName.partition(":")[0] if torch.version.hip else "",
        multiprocessors=properties.multi_processor_count,
        shared_bytes=getattr(
            properties, "shared_memory_per_block_optin", properties.shared_memory_per_block
        ),
    )
