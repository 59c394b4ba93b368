"""Choose the backward pass for a card and a problem."""

from __future__ import annotations

from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.pytorch.backward import backward as torch_backward
from attn_backend.spec import Card, Problem


def select_backward(card: Card, problem: Problem, kernel: str | None) -> Backward:
    return torch_backward
