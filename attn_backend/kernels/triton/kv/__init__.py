"""The family's key sources and cache formats, by the names that `attn_backend.kv` gives them."""

from __future__ import annotations

from attn_backend.kernels.triton.kv import (
    contiguous,
    fp8,
    indexed,
    latent,
    paged,
    scaled,
    unquantised,
)
from attn_backend.kernels.triton.kv.policies import Format, KeyFinder
from attn_backend.kv import CacheFormat, KeySource
from attn_backend.spec import Card

_SOURCES = {"contiguous": contiguous.FINDER, "paged": paged.FINDER, "indexed": indexed.FINDER}
_FORMATS = {
    "float16": unquantised.policy,
    "bfloat16": unquantised.policy,
    "float32": unquantised.policy,
    "fp8_e4m3": fp8.policy,
    "fp8_e4m3_fnuz": fp8.policy,
    "fp8_e5m2": fp8.policy,
    "fp8_ds_mla": latent.policy,
}


def finder_for(source: KeySource) -> KeyFinder:
    return _SOURCES[source.name]


def format_for(cache_format: CacheFormat, card: Card | None = None) -> Format:
    """Without a card, it uses no instruction that some cards lack."""
    policy = scaled.policy if cache_format.scaled else _FORMATS[cache_format.name]
    return policy(cache_format, card)
