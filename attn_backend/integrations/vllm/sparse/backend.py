"""What vLLM asks of a backend before it builds a sparse MLA layer, or its indexer's cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from vllm.v1.attention.backend import MultipleOf

from attn_backend.integrations.vllm.mla.backend import MlaBackend
from attn_backend.integrations.vllm.sparse.builder import IndexerBuilder, SparseBuilder
from attn_backend.integrations.vllm.sparse.layer import SparseLayer
from attn_backend.kv import DS_MLA

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheSpec

INDEXER_PAGE = 64


class SparseBackend(MlaBackend):
    supported_kv_cache_dtypes: ClassVar[list[Any]] = [*MlaBackend.supported_kv_cache_dtypes, DS_MLA]

    @staticmethod
    def get_impl_cls() -> Any:
        return SparseLayer

    @staticmethod
    def get_builder_cls() -> Any:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(INDEXER_PAGE)]

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        """Only so that the layer can refuse them. One model would otherwise drop its sinks."""
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class IndexerBackend(SparseBackend):
    @staticmethod
    def get_builder_cls() -> Any:
        return IndexerBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        """A page's layout depends on its size, so KV connectors need the size that vLLM uses."""
        return [INDEXER_PAGE]
