"""Copy a step's host arrays to the device without waiting for it."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import torch


def staged(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """`array` as the source of a copy to `device`. Only a copy from pinned memory does not wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def int32_on(device: torch.device, *arrays: npt.ArrayLike) -> tuple[torch.Tensor, ...]:
    """Each of the one-dimensional `arrays` as a tensor, all in one copy."""
    parts = [np.asarray(array) for array in arrays]
    joined = staged(np.concatenate(parts, dtype=np.int32), device).to(device, non_blocking=True)
    return joined.split([len(part) for part in parts])
