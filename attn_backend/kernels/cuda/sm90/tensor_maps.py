"""Describe q, k and v to the tensor copy engine."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from typing import Any

import torch

from attn_backend.jit.driver import aligned_bytes, bindings, on_device

MAP_BYTES = 128


def tensor_map(tensor: torch.Tensor, box: tuple[int, int, int], device: int) -> bytes:
    """A map over `[pages or requests, tokens, heads, columns]`, whose first axis is optional.

    `box` gives the tokens, heads and columns of one copy, which takes 64 or 128 bytes of each row
    and swizzles them. Columns past the tensor's last read as zeros.
    """
    return _encode(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize, box, device)


# A map holds only numbers, so an entry stays right after its tensor is gone.
@lru_cache(maxsize=4096)
def _encode(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    box: tuple[int, int, int],
    device: int,
) -> bytes:
    driver = bindings()
    sizes = [*reversed(shape), 1][:4]
    # The stride of an axis with one element is arbitrary, and the driver would refuse an odd one.
    byte_strides = [
        stride * itemsize if size > 1 else 16
        for size, stride in zip(sizes[1:], [*reversed(strides), 0][1:4], strict=True)
    ]
    element = "UINT8" if itemsize == 1 else "UINT16"
    encoded = aligned_bytes(MAP_BYTES)
    with on_device(device):
        status = _encoder()(
            encoded,
            int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
            4,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * 4)(*sizes),
            (ctypes.c_uint64 * 3)(*byte_strides),
            (ctypes.c_uint32 * 4)(*reversed(box), 1),
            (ctypes.c_uint32 * 4)(1, 1, 1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[2] * itemsize}B")),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
    if status:
        raise RuntimeError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
    return encoded.raw


@cache
def _encoder() -> Any:
    """The driver's own function. `cuda-bindings` would give it a map that is not aligned."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
