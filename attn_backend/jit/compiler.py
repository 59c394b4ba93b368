"""Compile a source to a cubin with NVRTC. It needs neither a GPU nor a toolkit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from attn_backend.jit.source import Source, files

# ptxas only remarks on these, though they cost a kernel most of its speed or hang it.
_FATAL_NOTES = (
    "wgmma.mma_async instructions are serialized",
    "setmaxnreg ignored",
    "warpgroup.arrive is injected",
)


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """Includes ptxas's report of registers and spills."""


def options(arch: str) -> list[str]:
    return [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", "--ptxas-options=-v"]


@cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def compile_source(source: Source, arch: str) -> Compiled:
    name = f"{source.entry}.cu"
    headers = {**files(), "config.cuh": source.config}
    (program,) = _call(
        "nvrtcCreateProgram",
        headers.pop(name).encode(),
        name.encode(),
        len(headers),
        [text.encode() for text in headers.values()],
        [header.encode() for header in headers],
    )
    try:
        flags = [flag.encode() for flag in options(arch)]
        (failed,) = _nvrtc().nvrtcCompileProgram(program, len(flags), flags)
        log = _read("ProgramLog", program).rstrip(b"\0").decode()
        if failed or any(note in log.replace("'", "") for note in _FATAL_NOTES):
            raise CompileError(f"NVRTC could not build {name} for {arch}:\n{log}")
        return Compiled(_read("CUBIN", program), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def _read(what: str, program: object) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status:
        raise CompileError(f"{function} failed with {status.name}")
    return results


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc
