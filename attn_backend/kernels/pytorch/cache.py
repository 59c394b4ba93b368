"""Store new tokens in a paged cache."""

from __future__ import annotations

import torch

from attn_backend.kernels.pytorch.kv import format_for
from attn_backend.kernels.requests import check_write_values
from attn_backend.spec import CacheWrite


@torch.no_grad()
def write_cache(write: CacheWrite) -> None:
    check_write_values(write)
    page_size = write.key_cache.shape[1]
    (tokens,) = (write.slots >= 0).nonzero(as_tuple=True)
    slots = write.slots[tokens]
    place = (slots // page_size, slots % page_size)
    keys, values = map(format_for, write.formats)
    keys.store(write.key_cache, place, write.key[tokens], write.k_descale)
    values.store(write.value_cache, place, write.value[tokens], write.v_descale)
