"""Describe q, k and v to the tensor copy engine."""

from __future__ import annotations

import ctypes
from functools import lru_cache

import torch

from attn_backend.jit.driver import bindings, call, on_device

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
    with on_device(device):
        encoded = call(
            "cuTensorMapEncodeTiled",
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            4,
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in byte_strides],
            [driver.cuuint32_t(size) for size in (*reversed(box), 1)],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[2] * itemsize}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
