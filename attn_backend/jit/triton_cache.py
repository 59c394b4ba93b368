"""Keep Triton's kernels in our cache too.

Triton's own cache cannot be filled ahead of time: vLLM moves it to a folder for each compiled
graph, its entries hold absolute paths, and it fails where it cannot write.
"""

from __future__ import annotations

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import CompiledKernel

from attn_backend.jit import cache


def compiled(program: Any, target: Any, options: Mapping[str, int]) -> Any:
    """What `triton.compile` returns for these."""

    def build() -> bytes:
        kernel = triton.compile(program, target=target, options=options)
        packed = io.BytesIO()
        with ZipFile(packed, "w", ZIP_DEFLATED) as archive:
            archive.comment = kernel.hash.encode()
            for name, path in kernel.metadata_group.items():
                archive.writestr(name, Path(path).read_bytes())
        return packed.getvalue()

    switches = sorted(get_cache_invalidating_env_vars().items())
    inputs = (program.hash(), target, options, triton.__version__, switches)
    entry = cache.fetch(f"triton_{program.name}", inputs, build)
    # Triton reads a kernel only from files, and has read them all when it returns.
    with ZipFile(io.BytesIO(entry)) as archive, tempfile.TemporaryDirectory() as folder:
        files = {name: archive.extract(name, folder) for name in archive.namelist()}
        return CompiledKernel(program, files, archive.comment.decode())
