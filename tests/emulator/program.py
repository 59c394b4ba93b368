"""A kernel that is built for the CPU, and its launch."""

import ctypes
import itertools
import re
import shutil
import subprocess
from functools import cache

from attn_backend.jit.source import CSRC
from tests.emulator import build

_PARAMETER_ALIGNMENT = 64
_LOCATION = re.compile(r"@(0x[0-9a-f]+)")


class KernelFault(RuntimeError):
    pass


# These two mirror `runtime/interface.h`.
class _Entry(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("has_static_shared", ctypes.c_int),
        ("parameter_sizes", ctypes.c_int * 8),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.POINTER(_Entry)),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("allocations", ctypes.POINTER(ctypes.c_uint64)),
        ("seed", ctypes.c_uint64),
        *((name, ctypes.c_int) for name in ("blocks", "threads", "base", "bytes", "seconds")),
    )


@cache
def _emulate():
    # PyDLL keeps the interpreter's lock, and the runtime serves one launch at a time.
    function = ctypes.PyDLL(str(build.runtime())).emulate
    function.restype = ctypes.c_char_p
    return function


class Program:
    def __init__(self, text, symbol, config=""):
        self._symbol = symbol
        self._path = build.kernel(text, symbol, config)
        self._entry = _Entry.in_dll(ctypes.CDLL(str(self._path)), "emulator_entry")
        self.parameter_sizes = [size for size in self._entry.parameter_sizes if size]

    @staticmethod
    @cache
    def of(source):
        return Program(f'#include "{source.file}"\n', source.symbol, source.config)

    def launch(
        self,
        blocks,
        threads,
        parameters,
        storages,
        *,
        shared_bytes=0,
        shared_base=0,
        seed=0,
        seconds=300,
    ):
        """`parameters` lie end to end, and `storages` are the global memory.

        After `seconds` of CPU time the kernel counts as hung.
        """
        sizes = self.parameter_sizes
        if blocks < 1 or not 1 <= threads <= 1024 or len(parameters) != sum(sizes):
            raise KernelFault(
                f"{self._symbol} cannot start with {blocks} blocks of {threads} threads, and "
                f"{len(parameters)} bytes for parameters of {sizes}"
            )
        buffer = ctypes.create_string_buffer(len(parameters) + _PARAMETER_ALIGNMENT)
        start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _PARAMETER_ALIGNMENT
        ctypes.memmove(start, parameters, len(parameters))
        pointers = (ctypes.c_void_p * (len(sizes) + 1))(*itertools.accumulate(sizes, initial=start))
        spans = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages if s.nbytes()]
        memory = (ctypes.c_uint64 * (2 * len(spans) + 2))(*itertools.chain(*spans))
        geometry = (blocks, threads, shared_base, shared_bytes)
        launch = _Launch(ctypes.pointer(self._entry), pointers, memory, seed, *geometry, seconds)
        if fault := _emulate()(ctypes.byref(launch)):
            raise KernelFault(f"{self._symbol}: {_LOCATION.sub(self._lines, fault.decode())}")

    def _lines(self, location):
        """The source lines at an offset in the library, innermost first."""
        if not shutil.which("addr2line"):
            return location[0]
        command = ["addr2line", "--inlines", "-e", self._path, location[1]]
        lines = subprocess.run(command, text=True, capture_output=True).stdout.splitlines()
        own = (line.split(" (")[0] for line in lines if not line.startswith(f"{build.HERE}/device"))
        return "".join(f"\n    at {line.removeprefix(f'{CSRC}/')}" for line in own)
