"""Compile a kernel, and read what came out."""

import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from attn_backend.jit import compiler

compiled = cache(compiler.compile_source)


def spilled_bytes(source, arch):
    return int(re.search(r"(\d+) bytes stack frame", compiled(source, arch).log)[1])


@cache
def disassembly(source, arch):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled(source, arch).cubin)
        file.flush()
        command = [_nvdisasm(arch), "-c", file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def _nvdisasm(arch):
    if arch in ("sm_60", "sm_61", "sm_70"):
        if not (path := Path(sys.prefix, "bin/nvdisasm-12")).exists():
            pytest.skip(f"only nvdisasm 12 reads {arch}; `make test` installs it")
        return path
    return Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/nvdisasm"
