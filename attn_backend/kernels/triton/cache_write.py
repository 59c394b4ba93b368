"""Launch the kernel that stores new tokens in a paged cache."""

from __future__ import annotations

import torch

from attn_backend.checks import is_aligned
from attn_backend.kernels.triton import launch, variants
from attn_backend.kernels.triton.arguments import per_head, tokens
from attn_backend.kernels.triton.records import Store
from attn_backend.spec import CacheWrite


def write_cache(write: CacheWrite) -> None:
    k, v, k_cache, v_cache = write.key, write.value, write.key_cache, write.value_cache
    pages, page_size, heads, _ = k_cache.shape
    head_size, value_size = k.shape[-1], v.shape[-1]
    aligned = all(
        map(is_aligned, (k, v) if k_cache.dtype == torch.uint8 else (k, v, k_cache, v_cache))
    )
    source = variants.write_source(
        k.dtype, k_cache.dtype, head_size, value_size, aligned, write.kv_format
    )
    kernel = launch.load(source, k.device)
    if count := len(write.slots):
        kernel.launch(
            (count, -(-heads // variants.write_heads(head_size, value_size))),
            Store(tokens(k), tokens(k_cache), per_head(write.k_descale)),
            Store(tokens(v), tokens(v_cache), per_head(write.v_descale)),
            write.slots.data_ptr(),
            pages * page_size,
            page_size,
            heads,
        )
