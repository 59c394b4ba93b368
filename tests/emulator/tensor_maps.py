"""Stand in for the driver's `cuTensorMapEncodeTiled`, with the limits that it sets."""

import ctypes
import struct
from contextlib import nullcontext

from attn_backend.kernels.cuda.sm90 import tensor_maps

# By the values of the driver's enums.
_ITEM_BYTES = {0: 1, 1: 2}
_SWIZZLE_BYTES = {2: 64, 3: 128}
_INVALID_VALUE = 1


def install(patch):
    patch.setattr(tensor_maps, "on_device", lambda device: nullcontext())
    patch.setattr(tensor_maps, "_encoder", lambda: _encode)


def _encode(encoded, element, rank, address, sizes, strides, box, steps, _, swizzle, *hints):
    """Lays the map out as `TensorMap` in `runtime/copies.cpp`."""
    item = _ITEM_BYTES[element]
    if rank != 4 or list(steps) != [1] * 4 or box[0] * item != _SWIZZLE_BYTES[swizzle]:
        raise NotImplementedError("the emulator copies dense 4-D boxes as wide as the swizzle")
    if (
        ctypes.addressof(encoded) % 64
        or any(n % 16 for n in (address.value, *strides))
        or not all(0 < n <= 2**32 for n in sizes)
        or not all(0 < n <= 256 for n in box)
        or max(strides) >= 2**40
    ):
        return _INVALID_VALUE
    struct.pack_into("13q", encoded, 0, address.value, *sizes, item, *strides, *box)
    return 0
