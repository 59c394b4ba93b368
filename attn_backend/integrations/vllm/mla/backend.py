"""What vLLM asks of a backend before it builds an MLA layer."""

from __future__ import annotations

from typing import Any

from attn_backend.integrations.vllm.backend import BaseBackend
from attn_backend.integrations.vllm.mla.builder import MlaBuilder
from attn_backend.integrations.vllm.mla.layer import MlaLayer
from attn_backend.integrations.vllm.support import WAY_OUT


class MlaBackend(BaseBackend):
    @staticmethod
    def get_impl_cls() -> type[MlaLayer]:
        return MlaLayer

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        reasons = super().validate_configuration(*args, **kwargs)
        if not cls.supports_kv_cache_dtype(name := kwargs["kv_cache_dtype"]):
            reasons = [
                reason.replace("kv_cache_dtype", f"kv_cache_dtype {name}") for reason in reasons
            ]
        return [*(f"{reason} with MLA" for reason in reasons), WAY_OUT] if reasons else []
