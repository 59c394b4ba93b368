"""Launch the kernel that stores new tokens in a paged cache."""

from __future__ import annotations

import threading

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.structs import layout
from attn_backend.kernels.hopper import variants
from attn_backend.kernels.hopper.arguments import address, byte_strides, descale_strides
from attn_backend.spec import CacheWrite

_MOST_THREADS = 512
_CHUNK = 8  # elements that a thread moves at once


class CacheWriter(threading.local):
    """Each thread has kernels of its own, since a kernel holds its parameters."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[torch.dtype, torch.dtype, int, int], Kernel] = {}

    def write(self, write: CacheWrite) -> None:
        k, v, k_cache, v_cache = write.key, write.value, write.key_cache, write.value_cache
        parameters = layout("write_cache.cu", "WriteParams")
        _, page_size, kv_heads, head_size = k_cache.shape
        k_chunks, v_chunks = head_size // _CHUNK, v.shape[2] // _CHUNK
        threads = min(kv_heads * (k_chunks + v_chunks), _MOST_THREADS)
        key = (k.dtype, k_cache.dtype, k.get_device(), threads)
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = Kernel(
                variants.cache_write_source(k.dtype, k_cache.dtype),
                variants.ARCH,
                k.get_device(),
                threads=threads,
                parameter_sizes=[parameters.size],
            )
        tokens = write.slots.shape[0]
        if tokens == 0:
            return
        a: dict[str, float] = {
            "slots": write.slots.data_ptr(),
            "k": k.data_ptr(),
            "v": v.data_ptr(),
            "k_cache": k_cache.data_ptr(),
            "v_cache": v_cache.data_ptr(),
            "k_descale": address(write.k_descale),
            "v_descale": address(write.v_descale),
            "k_descale_stride": descale_strides(write.k_descale)[1],
            "v_descale_stride": descale_strides(write.v_descale)[1],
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
        kernel.launch(tokens, parameters.pack(a), early=True)
