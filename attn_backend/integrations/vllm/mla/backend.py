"""What vLLM asks of a backend before it builds an MLA layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from attn_backend.integrations.vllm import NAME
from attn_backend.integrations.vllm.backend import Backend
from attn_backend.integrations.vllm.mla.builder import MlaBuilder
from attn_backend.integrations.vllm.mla.layer import MlaLayer
from attn_backend.integrations.vllm.support import WAY_OUT

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheSpec


class MlaBackend(AttentionBackend):
    """No subclass of `Backend`, so that it does not inherit the features which that declares."""

    supported_dtypes = Backend.supported_dtypes
    supported_kv_cache_dtypes = Backend.supported_kv_cache_dtypes

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[MlaLayer]:
        return MlaLayer

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        reasons = super().validate_configuration(*args, **kwargs)
        return [*(f"{reason} with MLA" for reason in reasons), WAY_OUT] if reasons else []
