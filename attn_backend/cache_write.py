"""Check a cache write and run it: directly, or as an operator that `torch.compile` can trace."""

from __future__ import annotations

import torch

from attn_backend.checks import (
    check_cache_write,
    check_one_device,
    is_aligned,
    is_aligned_cache,
    is_latent,
)
from attn_backend.kernels.cards import describe
from attn_backend.kernels.debug import can_wait
from attn_backend.kernels.selection import select
from attn_backend.kv import DS_MLA, KV_FORMATS
from attn_backend.overlap import overlap
from attn_backend.spec import CacheWrite, Problem


def store(write: CacheWrite, kernel: str | None) -> None:
    check_cache_write(write)
    key, value, key_cache, value_cache = write[:4]
    if overlap(key_cache, value_cache) and not _is_latent_write(write):
        raise ValueError(
            "key_cache and value_cache share memory, so one would overwrite the other; keep them "
            "apart, or make value_cache and value the leading columns of key_cache and key"
        )
    # A token that lies in a cache could be overwritten before it is read.
    key, value = (
        x.clone(memory_format=torch.contiguous_format)
        if overlap(x, key_cache) or overlap(x, value_cache)
        else x
        for x in (key, value)
    )
    _, page_size, heads, _ = key_cache.shape
    problem = Problem(
        q_heads=heads,
        kv_heads=heads,
        head_size=key.shape[-1],
        value_size=value.shape[-1],
        q_dtype=key.dtype,
        kv_dtype=key_cache.dtype,
        out_dtype=key.dtype,
        page_size=page_size,
        aligned=is_aligned(key)
        and is_aligned(value)
        and is_aligned_cache(key_cache, value_cache, write.kv_format),
        kv_format=write.kv_format,
        latent=write.kv_format == DS_MLA,
    )
    family = select(describe(key.device), problem, kernel)
    if not key.is_meta:
        family.write_cache(CacheWrite(key, value, *write[2:]))


def _is_latent_write(write: CacheWrite) -> bool:
    """Whether the values are the keys' leading columns, as in MLA, so that both stores agree."""
    key, value, key_cache, value_cache, slots, k_descale, v_descale, kv_format = write
    if kv_format in KV_FORMATS or not is_latent(key_cache, value_cache):
        return False
    if (is_latent(key, value) and k_descale is v_descale) or not can_wait(key.device):
        return True
    first, second = (
        tokens[: len(slots), :, : value.shape[-1]][slots >= 0].float()
        / (1 if descale is None else descale.reshape(-1, 1))
        for tokens, descale in ((key, k_descale), (value, v_descale))
    )
    return torch.equal(first, second)


@torch.library.custom_op("attn_backend::write_cache", mutates_args=("key_cache", "value_cache"))
def store_operator(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    kernel: str | None,
    kv_format: str | None = None,
) -> None:
    write = CacheWrite(key, value, key_cache, value_cache, slots, k_descale, v_descale, kv_format)
    store(write, kernel)


@store_operator.register_fake
def _store_nothing(*arguments: object) -> None:
    check_one_device(**dict(zip(CacheWrite._fields, arguments, strict=False)))
