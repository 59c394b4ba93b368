"""Store new tokens in a paged cache."""

from __future__ import annotations

import torch

from attn_backend.kernels.requests import check_write_values
from attn_backend.spec import FP8S, CacheWrite


@torch.no_grad()
def write_cache(write: CacheWrite) -> None:
    check_write_values(write)
    page_size = write.key_cache.shape[1]
    (tokens,) = (write.slots >= 0).nonzero(as_tuple=True)
    slots = write.slots[tokens]
    place = (slots // page_size, slots % page_size)
    for new, cache, descale in (
        (write.key[tokens], write.key_cache, write.k_descale),
        (write.value[tokens], write.value_cache, write.v_descale),
    ):
        if cache.dtype in FP8S:
            cache.view(torch.uint8)[place] = _quantise(new, descale, cache.dtype).view(torch.uint8)
        else:
            cache[place] = new


def _quantise(
    tokens: torch.Tensor, descale: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    scaled = tokens.float() if descale is None else tokens.float() / descale.reshape(-1, 1)
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype)
