"""Hand each request's softmax scale factor to the kernel, in a tensor that graphs can keep."""

from __future__ import annotations

import numpy as np
import torch

from attn_backend.serving.transfer import staged


class RequestScales:
    """One factor for each request of a batch. `tensor` goes in `Scoring.request_scales`."""

    def __init__(self, requests: int, device: torch.device) -> None:
        self.tensor = torch.ones(requests, dtype=torch.float32, device=device)
        self._current: np.ndarray | None = None  # None while the tensor is all ones

    def update(self, factors: np.ndarray | None) -> None:
        """Set a step's float32 factors; None if all are 1. Only a change costs a launch."""
        if factors is None:
            if self._current is not None:
                self.tensor.fill_(1.0)
        elif self._current is None or not np.array_equal(factors, self._current):
            # Later rows keep stale factors, which only padding reads.
            source = staged(factors, self.tensor.device)
            self.tensor[: len(factors)].copy_(source, non_blocking=True)
        self._current = factors
