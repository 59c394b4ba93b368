"""Address the tensors that the records describe."""

import triton
import triton.language as tl

from attn_backend.kernels.triton.records import Factor, Tokens


@triton.jit
def present(address: tl.tensor) -> tl.tensor:
    return address.to(tl.int64) != 0


@triton.jit
def locate(tensor: Tokens, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of each row's first column. The strides make the sums 64-bit."""
    offset = outer * tensor.outer_stride + token * tensor.token_stride + head * tensor.head_stride
    return tensor.address + offset


@triton.jit
def load_rows(
    rows: tl.tensor, live: tl.tensor, columns: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """[rows, columns]. Dead rows and columns from `size` on are not read, and give 0."""
    mask = live[:, None] & (columns < size)[None, :]
    return tl.load(rows[:, None] + columns[None, :], mask=mask, other=0)


@triton.jit
def store_rows(rows: tl.tensor, live: tl.tensor, values: tl.tensor, size: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[1])
    mask = live[:, None] & (columns < size)[None, :]
    tl.store(rows[:, None] + columns[None, :], values.to(rows.dtype.element_ty), mask=mask)


@triton.jit
def load_factor(factor: Factor, request: tl.tensor, head: tl.tensor) -> tl.tensor:
    """1 if the factor is absent."""
    address = factor.address + request * factor.request_stride + head * factor.head_stride
    return tl.load(address, mask=present(factor.address), other=1.0)
