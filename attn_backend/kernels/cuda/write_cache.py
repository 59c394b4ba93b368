"""Launch the kernel that stores new tokens in a paged cache."""

from __future__ import annotations

import threading
from collections.abc import Callable

from attn_backend.jit.driver import Kernel
from attn_backend.jit.recording import current
from attn_backend.jit.structs import layout
from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.arguments import address, byte_strides, factor_strides
from attn_backend.kernels.cuda.loader import load
from attn_backend.kernels.cuda.variant import Target, cache_write_source
from attn_backend.kv import head_sizes
from attn_backend.memo import Memo
from attn_backend.spec import CacheWrite, Card

_MOST_THREADS = 512
_CHUNK = 8  # elements that a thread moves at once
_REMEMBERED_WRITES = 4096


class CacheWriter(threading.local):
    """Remembers each write's launch, for each host thread, since threads do not share kernels."""

    def __init__(self, target_on: Callable[[Card], Target]) -> None:
        self._target_on = target_on
        self._launches: Memo[tuple[Kernel, bytes, bool]] = Memo(_REMEMBERED_WRITES)

    def write(self, write: CacheWrite) -> None:
        k, v, k_cache, v_cache, slots, k_descale, v_descale, kv_format = write
        # A layer sees the same few addresses step after step. This holds all that `_prepare` reads.
        signature = (
            k.data_ptr(), k.stride(), k.dtype, v.data_ptr(), v.stride(), slots.data_ptr(),
            k_cache.data_ptr(), k_cache.stride(), k_cache.shape, k_cache.dtype,
            v_cache.data_ptr(), v_cache.stride(), v_cache.shape, kv_format,
            address(k_descale), factor_strides(k_descale),
            address(v_descale), factor_strides(v_descale),
        )  # fmt: skip
        launch = self._launches.get(signature)
        if launch is None:
            launch = self._launches.keep(signature, self._prepare(write))
        kernel, parameters, early = launch
        if tokens := slots.numel():
            kernel.launch(tokens, parameters, early=early)
        if current.recording:
            current.recording.given += write

    def _prepare(self, write: CacheWrite) -> tuple[Kernel, bytes, bool]:
        k, v, k_cache, v_cache, slots, k_descale, v_descale, kv_format = write
        _, page_size, kv_heads, _ = k_cache.shape
        sizes = head_sizes(k_cache, v_cache, kv_format)
        k_chunks, v_chunks = (size // _CHUNK for size in sizes)
        a: dict[str, float] = {
            "slots": slots.data_ptr(),
            "k": k.data_ptr(),
            "v": v.data_ptr(),
            "k_cache": k_cache.data_ptr(),
            "v_cache": v_cache.data_ptr(),
            "k_descale": address(k_descale),
            "v_descale": address(v_descale),
            "k_descale_stride": factor_strides(k_descale)[1],
            "v_descale_stride": factor_strides(v_descale)[1],
            "page_size": page_size,
            "kv_heads": kv_heads,
            "k_chunks": k_chunks,
            "v_chunks": v_chunks,
        }
        _, a["k_token_stride"], a["k_head_stride"] = byte_strides(k)
        _, a["v_token_stride"], a["v_head_stride"] = byte_strides(v)
        k_strides, v_strides = byte_strides(k_cache), byte_strides(v_cache)
        a["k_cache_page_stride"], a["k_cache_token_stride"], a["k_cache_head_stride"] = k_strides
        a["v_cache_page_stride"], a["v_cache_token_stride"], a["v_cache_head_stride"] = v_strides
        threads = min(kv_heads * (k_chunks + v_chunks), _MOST_THREADS)
        if kv_format:
            threads += -threads % 64  # Pairs of warps take keys and values.
        target = self._target_on(describe(k_cache.device))
        source = cache_write_source(k.dtype, k_cache.dtype, target.isa, kv_format, sizes)
        parameters = layout(source.file, "WriteParams")
        kernel = load(source, parameters, target.arch, k_cache.get_device(), threads=threads)
        return kernel, parameters.pack(a), target.starts_early
