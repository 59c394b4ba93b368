"""Stand in for the driver's `cuTensorMapEncodeTiled`, with the limits that it sets."""

import ctypes
import struct
from contextlib import nullcontext

from attn_backend.kernels.hopper import tensor_maps

_ITEM_BYTES = {"UINT8": 1, "UINT16": 2}


def install(patch):
    patch.setattr(tensor_maps, "on_device", lambda device: nullcontext())
    patch.setattr(tensor_maps, "call", lambda function, *arguments: _Map(*arguments))


class _Map:
    """Laid out as `TensorMap` in `runtime/copies.cpp`."""

    def __init__(self, element, rank, address, sizes, strides, box, steps, _, swizzle, *hints):
        sizes, strides, box, steps = ([int(n) for n in ns] for ns in (sizes, strides, box, steps))
        item = _ITEM_BYTES[element.name.rpartition("_")[2]]
        width = int(swizzle.name.rpartition("_")[2].removesuffix("B"))
        if rank != 4 or steps != [1] * 4 or box[0] * item != width:
            raise NotImplementedError("the emulator copies dense 4-D boxes as wide as the swizzle")
        if (
            any(n % 16 for n in (address, *strides))
            or not all(0 < n <= 2**32 for n in sizes)
            or not all(0 < n <= 256 for n in box)
            or max(strides) >= 2**40
        ):
            raise RuntimeError("cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID_VALUE")
        fields = struct.pack("13q", address, *sizes, item, *strides, *box)
        self._bytes = ctypes.create_string_buffer(fields, tensor_maps.MAP_BYTES)

    def getPtr(self):
        return ctypes.addressof(self._bytes)
