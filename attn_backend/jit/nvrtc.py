"""Find an NVRTC that builds for a target, and call it.

CUDA 13 starts at sm_75, so older targets may need NVRTC 12 beside it. `cuda-bindings` can load only
one version, which is why the calls go through ctypes.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata

_OLD_PACKAGE = "nvidia-cuda-nvrtc-cu12"
_OLD_LIBRARY = "libnvrtc.so.12"
_COMPILATION_FAILED = 6
_TEGRA = {53, 62, 72, 87, 101, 110}  # Their code runs on no other target.


class CompileError(RuntimeError):
    pass


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        archs = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        self.version = (major.value, minor.value)
        self.archs = frozenset(archs)

    def target(self, arch: str) -> str | None:
        """`arch` if it is listed, or else the nearest lower target whose code runs on it."""
        number = _number(arch)
        if number in self.archs:
            return arch
        lower = [n for n in self.archs - _TEGRA if n // 10 == number // 10 and n < number]
        return f"sm_{max(lower)}" if lower else None

    def build(self, name: str, files: Mapping[str, str], flags: Sequence[str]) -> tuple[bytes, str]:
        """The cubin of `files[name]`, which is empty if the source is at fault, and the log."""
        program = ctypes.c_void_p()
        self._call(
            "nvrtcCreateProgram",
            ctypes.byref(program),
            files[name].encode(),
            name.encode(),
            len(files),
            _strings(list(files.values())),
            _strings(list(files)),
        )
        try:
            status = self._library.nvrtcCompileProgram(program, len(flags), _strings(flags))
            log = self._read("ProgramLog", program).rstrip(b"\0").decode()
            if status not in (0, _COMPILATION_FAILED):
                log += self._library.nvrtcGetErrorString(status).decode()
            return b"" if status else self._read("CUBIN", program), log
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _read(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            cause = self._library.nvrtcGetErrorString(status).decode()
            raise CompileError(f"{function} failed with {cause}")


def for_arch(arch: str) -> Nvrtc:
    """PyTorch's NVRTC if it can build for `arch`, such as "sm_90a", and else NVRTC 12."""
    usual = _usual()
    if usual.target(arch):
        return usual
    lacks = f"NVRTC {usual.version[0]}.{usual.version[1]} cannot build for {arch}"
    if _number(arch) > min(usual.archs):
        raise CompileError(f"{lacks}. Install a build of PyTorch for a newer CUDA.")
    try:
        return _old()
    except OSError as error:
        raise CompileError(f"{lacks}. Run `pip install {_OLD_PACKAGE}`.") from error


def _number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


@cache
def _usual() -> Nvrtc:
    from cuda.bindings import nvrtc

    _, major, _ = nvrtc.nvrtcVersion()  # This finds and loads it, so that its name is enough.
    return Nvrtc(f"libnvrtc.so.{major}")


@cache
def _old() -> Nvrtc:
    try:
        path = metadata.distribution(_OLD_PACKAGE).locate_file("nvidia/cuda_nvrtc/lib")
    except metadata.PackageNotFoundError:
        return Nvrtc(_OLD_LIBRARY)
    return Nvrtc(f"{path}/{_OLD_LIBRARY}")


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
