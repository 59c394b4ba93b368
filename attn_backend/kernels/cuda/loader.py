"""Load the small kernels that no plan owns: the cache write, the append and RoPE."""

from __future__ import annotations

import threading
from functools import lru_cache

from attn_backend.jit.driver import Kernel
from attn_backend.jit.source import Source
from attn_backend.jit.structs import Layout


def load(source: Source, parameters: Layout, arch: str, device: int, *, threads: int) -> Kernel:
    """A `Kernel` holds its parameters, so each host thread gets its own. `threads` is a block's."""
    return _load(source, parameters, arch, device, threads, threading.get_ident())


@lru_cache(maxsize=1024)
def _load(
    source: Source, parameters: Layout, arch: str, device: int, threads: int, host_thread: int
) -> Kernel:
    return Kernel(source, arch, device, threads=threads, parameter_sizes=[parameters.size])
