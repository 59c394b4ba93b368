"""What vLLM asks of a backend before it builds a model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from attn_backend.integrations.vllm import NAME, caches
from attn_backend.integrations.vllm.builder import Builder
from attn_backend.integrations.vllm.layer import ATTENTION_TYPES, Layer
from attn_backend.integrations.vllm.support import WAY_OUT
from attn_backend.kv import KV_FORMATS

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
    from vllm.v1.kv_cache_layout import KVCacheLayout


class BaseBackend(AttentionBackend):
    """What holds for MLA too. Head sizes depend on the card, so each layer checks its own."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[Any]] = [*caches.UNQUANTISED, *caches.E4M3]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Backend(BaseBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[Any]] = [
        *BaseBackend.supported_kv_cache_dtypes,
        caches.E5M2,
        *caches.COMPACT,
    ]

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        kv_format = caches.compact_format(spec)
        if kv_format is None:
            return spec
        keys, values = KV_FORMATS[kv_format]
        content = keys.row_bytes(spec.head_size) + values.row_bytes(spec.head_size_v)
        return replace(spec, state_content_bytes=content)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ATTENTION_TYPES

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        """Only so that the layer is told of it, and can refuse it with the way out."""
        return True

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        reasons = super().validate_configuration(*args, **kwargs)
        return [*reasons, WAY_OUT] if reasons else []


class CompactBackend(Backend):
    """The CUDA kernels copy a compact cache's tokens in runs, so a head's must lie together."""

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        from vllm.v1.kv_cache_layout import KVCacheLayout as Layout

        return Layout.LBHNC, Layout.BLHNC, Layout.BHLNC, Layout.LHBNC
