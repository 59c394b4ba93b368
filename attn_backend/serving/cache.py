"""One layer's views of an engine's paged cache, and the write into them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attn_backend.kernels.family import Family
from attn_backend.kv import head_sizes
from attn_backend.spec import CacheWrite


class PagedCache(NamedTuple):
    """Views cost microseconds each, so a layer keeps these until the engine replaces `source`."""

    source: torch.Tensor  # the engine's tensor, in its own layout
    keys: torch.Tensor  # [pages, page_size, kv_heads, head_size]
    values: torch.Tensor  # [pages, page_size, kv_heads, value_size]
    targets: tuple[torch.Tensor, ...]
    """The two views that `write` fills: `keys` and `values`, or two parts of MLA's one row."""
    k_descale: torch.Tensor | None
    v_descale: torch.Tensor | None
    family: Family
    kv_format: str | None = None

    def describe_write(
        self, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor
    ) -> CacheWrite:
        key_cache, value_cache = self.targets
        descales = self.k_descale, self.v_descale
        return CacheWrite(key, value, key_cache, value_cache, slots, *descales, self.kv_format)

    def write(self, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> None:
        self.family.write_cache(self.describe_write(key, value, slots))

    def compile_write(self, dtype: torch.dtype) -> None:
        """Compile `write` for tokens of `dtype`, by storing none."""
        sizes = head_sizes(self.targets[0], self.targets[1], self.kv_format)
        token = self.keys.new_empty(1, self.keys.shape[2], sum(sizes), dtype=dtype)
        key, value = token.split(sizes, dim=-1)
        self.write(key, value, token.new_empty(0, dtype=torch.int64))
