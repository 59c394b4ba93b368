"""Check a cache write and run it: directly, or as an operator that `torch.compile` can trace."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from attn_backend.checks import (
    check_cache_write,
    check_one_device,
    is_aligned,
    is_aligned_cache,
    is_latent,
)
from attn_backend.kernels.cards import describe
from attn_backend.kernels.debug import can_wait, is_debugging
from attn_backend.kernels.family import Family
from attn_backend.kernels.selection import forced_family, select
from attn_backend.kv import DS_MLA, KV_FORMATS
from attn_backend.memo import Memo, signature
from attn_backend.overlap import overlap
from attn_backend.spec import CacheWrite, Problem

_families: Memo[Family] = Memo()
"""By signature, the family of each write that passed the checks and had no overlapping tensors."""


def store(write: CacheWrite, kernel: str | None) -> None:
    key, value, key_cache, value_cache = write[:4]
    call = _signature(write, kernel)
    if (known := _families.get(call)) is not None:
        known.write_cache(write)
        return
    check_cache_write(write)
    shared = overlap(key_cache, value_cache)
    if shared and not _is_latent_write(write):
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
    if key.is_meta:
        return
    family.write_cache(CacheWrite(key, value, *write[2:]))
    # On a CPU the checks read values too.
    if key.is_cuda and not shared and key is write.key and value is write.value:
        _families.keep(call, family)


def _signature(write: CacheWrite, kernel: str | None) -> Hashable:
    """Addresses decide alignment and overlap. A decode loop meets the same few again and again."""
    try:
        addresses = [x.data_ptr() for x in write[:4]]
    except (AttributeError, RuntimeError):
        return object()
    return signature((*write, forced_family(kernel))), *addresses, is_debugging()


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
