"""The class that is registered under our name, and that names the backend for each layer.

vLLM's platforms validate the registered class for a layer, and then import whichever class its
`full_cls_name` names. Where vLLM uses this class directly, it is the ordinary backend.
"""

from __future__ import annotations

from typing import Any, ClassVar

from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend

from attn_backend.integrations.vllm import caches
from attn_backend.integrations.vllm.backend import Backend, CompactBackend
from attn_backend.integrations.vllm.support import WAY_OUT


class Front(Backend):
    _validated: ClassVar[type[AttentionBackend] | None] = None

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        Front._validated = None
        backend = _backend_for(
            kwargs["use_mla"], kwargs.get("use_dcp", False), kwargs.get("use_sparse", False)
        )
        if not current_platform.is_rocm():
            # A sharded layer has one KV head, whose tokens lie together in any layout.
            if backend is Backend and kwargs["kv_cache_dtype"] in caches.COMPACT:
                backend = CompactBackend
            reasons: list[str] = backend.validate_configuration(*args, **kwargs)
            Front._validated = None if reasons else backend
            return reasons
        if backend is not Backend:  # That platform never asks for `full_cls_name`.
            return ["on ROCm, vLLM cannot select our MLA or context-parallel layers", WAY_OUT]
        return Backend.validate_configuration(*args, **kwargs)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        """Only the first answer after a validation is redirected; vLLM also groups layers by it."""
        backend, Front._validated = Front._validated or cls, None
        return backend.__module__, backend.__qualname__


def _backend_for(latent: bool, sharded: bool, sparse: bool) -> type[AttentionBackend]:
    """Imported late, since each pulls in parts of vLLM that other models do without."""
    if latent and sparse:
        from attn_backend.integrations.vllm.sparse.backend import SparseBackend

        return SparseBackend
    if latent:
        from attn_backend.integrations.vllm.mla.backend import MlaBackend

        return MlaBackend
    if sharded:
        from attn_backend.integrations.vllm.context_parallel.backend import ShardedBackend

        return ShardedBackend
    return Backend
