"""Whether strided views share a byte. The answer is exact, so interleaved views count as apart."""

from __future__ import annotations

from functools import lru_cache
from math import gcd

import torch

Axes = tuple[tuple[int, int], ...]
"""For each dimension, its stride in bytes and its last index. An element's bytes are one too."""


def byte_span(tensor: torch.Tensor) -> int:
    """From the first byte to just past the last; 0 for a tensor without memory."""
    if tensor.is_meta or not tensor.numel():
        return 0
    return tensor.nbytes if tensor.is_contiguous() else _reach(_axes_of(tensor)) + 1


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors on one device have a byte in common."""
    distance = b.data_ptr() - a.data_ptr()
    if distance < 0:
        a, b, distance = b, a, -distance
    if distance >= byte_span(a) or not (b_span := byte_span(b)):
        return False
    # Counting b's indices from its far end makes every term of the equation positive.
    return _is_offset(distance + b_span - 1, _axes_of(a) + _axes_of(b))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two of its elements share memory, as after `expand` or `unfold`."""
    return not tensor.is_contiguous() and _repeats(_axes_of(tensor))


def _axes_of(tensor: torch.Tensor) -> Axes:
    return _axes(tensor.shape, tensor.stride(), tensor.itemsize)


@lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Axes:
    steps = ((stride * itemsize, size - 1) for size, stride in zip(shape, strides, strict=True))
    return (*sorted((step for step in steps if step[1] > 0), reverse=True), (1, itemsize - 1))


@lru_cache(maxsize=1024)
def _reach(axes: Axes) -> int:
    return sum(stride * last for stride, last in axes)


@lru_cache(maxsize=1024)
def _repeats(axes: Axes) -> bool:
    """Two equal addresses first differ along some axis: its first slice meets a later one."""
    for i, (stride, last) in enumerate(axes[:-1]):
        inner = axes[i + 1 :]
        if _is_offset(_reach(inner) - stride, ((stride, last - 1), *inner, *inner)):
            return True
    return False


@lru_cache(maxsize=1024)
def _is_offset(offset: int, axes: Axes) -> bool:
    """Whether some index along each axis adds up to `offset`."""
    joined: list[tuple[int, int]] = []  # An axis that continues a finer one without a gap joins it.
    for stride, last in sorted(axis for axis in axes if all(axis)):
        fine, fine_last = joined[-1] if joined else (1, -1)
        if stride % fine == 0 and stride <= fine * (fine_last + 1):
            joined[-1] = (fine, fine_last + last * stride // fine)
        else:
            joined.append((stride, last))
    return _search(offset, tuple(joined))


def _search(offset: int, axes: Axes) -> bool:
    """`axes` go from fine to coarse. Nested strides leave one or two indices to try on each."""
    if not axes:
        return offset == 0
    if offset % gcd(*(stride for stride, _ in axes)):
        return False
    finer, (stride, last) = axes[:-1], axes[-1]
    least = max(-((_reach(finer) - offset) // stride), 0)
    return any(
        _search(offset - index * stride, finer)
        for index in range(least, min(offset // stride, last) + 1)
    )
