"""The values of `--kv-cache-dtype`, as the kernels know them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from vllm.platforms import current_platform

from attn_backend.integrations.vllm import OWN_CACHE
from attn_backend.kv import DS_MLA
from attn_backend.spec import FP8_FNUZ

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import AttentionSpec

UNQUANTISED = ("auto", "float16", "bfloat16")
E4M3 = ("fp8", "fp8_e4m3")
E5M2 = "fp8_e5m2"
COMPACT = (OWN_CACHE, "int8_per_token_head", "int4_per_token_head", "fp8_per_token_head")


class Storage(NamedTuple):
    dtype: torch.dtype
    kv_format: str | None = None


def storage(name: str, model_dtype: torch.dtype) -> Storage:
    if name == "fp8_per_token_head" and current_platform.fp8_dtype() == FP8_FNUZ:
        return Storage(torch.uint8, "fp8_fnuz_per_token_head")
    if name in (*COMPACT, DS_MLA):
        return Storage(torch.uint8, name)
    if name in E4M3:
        return Storage(current_platform.fp8_dtype())
    return Storage(torch.float8_e5m2 if name == E5M2 else model_dtype)


def compact_format(spec: AttentionSpec) -> str | None:
    """A spec holds only the mode. vLLM names its own after their dtypes, and ours is CUSTOM."""
    name = spec.kv_quant_mode.name.lower()
    return OWN_CACHE if name == "custom" else name if name in COMPACT else None
