"""Compile a source to a cubin with NVRTC. It needs neither a GPU nor a toolkit."""

from __future__ import annotations

from dataclasses import dataclass

from attn_backend.jit import nvrtc
from attn_backend.jit.nvrtc import CompileError
from attn_backend.jit.source import Source, files

# ptxas only remarks on these, though they cost a kernel most of its speed or hang it.
_FATAL_NOTES = (
    "wgmma.mma_async instructions are serialized",
    "setmaxnreg ignored",
    "warpgroup.arrive is injected",
)


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """Includes ptxas's report of registers and spills."""


def options(arch: str) -> list[str]:
    return [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", "--ptxas-options=-v"]


def version(arch: str) -> tuple[int, int]:
    return nvrtc.for_arch(arch).version


def compile_source(source: Source, arch: str) -> Compiled:
    name = f"{source.entry}.cu"
    cubin, log = nvrtc.for_arch(arch).build(
        name, {**files(), "config.cuh": source.config}, options(arch)
    )
    if not cubin or any(note in log.replace("'", "") for note in _FATAL_NOTES):
        raise CompileError(f"NVRTC could not build {name} for {arch}:\n{log}")
    return Compiled(cubin, log)
