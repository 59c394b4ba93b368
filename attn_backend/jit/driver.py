"""Load and launch kernels through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from attn_backend.jit import cache as disk_cache
from attn_backend.jit import counters, rehearsal
from attn_backend.jit.recording import current
from attn_backend.jit.source import Source

_ALIGNMENT = 64  # of a tensor map, both where the driver encodes one and where it reads one


@cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: object) -> Any:
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def aligned_bytes(size: int) -> ctypes.Array[ctypes.c_char]:
    room = ctypes.create_string_buffer(size + _ALIGNMENT)
    return (ctypes.c_char * size).from_buffer(room, -ctypes.addressof(room) % _ALIGNMENT)


@cache
def _primary_context(device: int) -> Any:
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@cache
def _load(source: Source, arch: str, device: int, shared_bytes: int) -> Any:
    image = disk_cache.cubin(source, arch)
    counters.compiles += 1
    with on_device(device):
        module = call("cuModuleLoadData", image)
        function = call("cuModuleGetFunction", module, source.symbol.encode())
        if shared_bytes:
            attribute = bindings().CUfunction_attribute
            for name, value in (
                (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
                (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
            ):
                call("cuFuncSetAttribute", function, name, value)
    return function


class Kernel:
    """A loaded kernel with room for its parameters. One thread at a time may launch it."""

    def __init__(
        self,
        source: Source,
        arch: str,
        device: int,
        *,
        threads: int,
        parameter_sizes: Sequence[int],
        shared_bytes: int = 0,
    ) -> None:
        if rehearsal.current:
            build = partial(disk_cache.cubin, source, arch)
            rehearsal.current.kernels[source] = rehearsal.Wanted(f"CUDA {source.entry}", build)
            return
        driver = bindings()
        self._function = _load(source, arch, device, shared_bytes)
        self._device = device
        self._context = int(_primary_context(device))
        self._current_context = driver.cuCtxGetCurrent
        self._launch = driver.cuLaunchKernelEx

        buffer = aligned_bytes(sum(parameter_sizes))
        self._parameters = memoryview(buffer).cast("B")
        starts = itertools.accumulate(parameter_sizes[:-1], initial=ctypes.addressof(buffer))
        self._pointers = (ctypes.c_void_p * len(parameter_sizes))(*starts)

        overlap = driver.CUlaunchAttribute()
        overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX = threads
        config.sharedMemBytes = shared_bytes
        config.attrs = [overlap]
        self._stream: int | None = None

    def launch(self, blocks: int, parameters: bytes, *, early: bool) -> None:
        """With `early`, it may start before the previous kernel ends, and must wait for that."""
        if current.recording:
            current.recording.launches.append(partial(self._start, blocks, parameters, early))
        self._start(blocks, parameters, early)

    def _start(self, blocks: int, parameters: bytes, early: bool) -> None:
        self._parameters[:] = parameters
        config = self._config
        config.gridDimX = blocks
        config.numAttrs = int(early)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if stream != self._stream:
            config.hStream = self._stream = stream
        arguments = (config, self._function, ctypes.addressof(self._pointers), 0)
        if int(self._current_context()[1]) == self._context:
            (status,) = self._launch(*arguments)
        else:
            with on_device(self._device):
                (status,) = self._launch(*arguments)
        if status:
            raise RuntimeError(f"cuLaunchKernelEx failed with {status.name}")
        counters.launches += 1
