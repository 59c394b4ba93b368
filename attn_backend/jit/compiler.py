"""Compile a source to a cubin with NVRTC. It needs neither a GPU nor a toolkit."""

from __future__ import annotations

from dataclasses import dataclass

from attn_backend.jit import nvrtc
from attn_backend.jit.nvrtc import CompileError
from attn_backend.jit.source import Source, files

# ptxas only remarks on these. The first hangs a kernel, and the others cost it much of its speed.
_FATAL_REMARK = "setmaxnreg ignored"
_SLOW_REMARKS = ("wgmma.mma_async instructions are serialized", "warpgroup.arrive is injected")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """Includes ptxas's report of registers and spills."""
    slowdown: str
    """Why the kernel, though right, is slower than another NVRTC would make it; empty if not."""


def options(arch: str) -> list[str]:
    target = nvrtc.for_arch(arch).target(arch)
    return [f"--gpu-architecture={target}", "--std=c++17", "-default-device", "--ptxas-options=-v"]


def version(arch: str) -> tuple[int, int]:
    return nvrtc.for_arch(arch).version


def compile_source(source: Source, arch: str) -> Compiled:
    cubin, log = nvrtc.for_arch(arch).build(
        source.file, {**files(), "config.cuh": source.config}, options(arch)
    )
    if not cubin or _FATAL_REMARK in log.replace("'", ""):
        raise CompileError(f"NVRTC could not build {source.file} for {arch}:\n{log}")
    return Compiled(cubin, log, _slowdown(source, arch, log))


def _slowdown(source: Source, arch: str, log: str) -> str:
    name = "NVRTC {}.{}".format(*version(arch))
    if any(remark in log for remark in _SLOW_REMARKS):
        return f"{name} serialised its matrix instructions"
    if source.entry.startswith("sm90/") and version(arch) < (12, 8):
        return f"{name} keeps its matrix descriptors out of the uniform registers"
    return ""
