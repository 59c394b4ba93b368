"""Choose the backward pass for a card and a problem."""

from __future__ import annotations

from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.pytorch.backward import backward as torch_backward
from attn_backend.kernels.selection import support, warn_once
from attn_backend.spec import Card, Problem

_LARGEST_FUSED_HEAD = 256


def select_backward(card: Card, problem: Problem, kernel: str | None) -> Backward:
    """The `torch` family has a backward pass of its own, and the others share Triton's."""
    if support(card, problem, kernel).family == "torch":
        return torch_backward
    cause = support(card, problem, "triton").refusals.get("triton")
    if max(problem.head_size, problem.value_size) > _LARGEST_FUSED_HEAD:
        cause = f"it takes heads of at most {_LARGEST_FUSED_HEAD}"
    if cause is not None:
        warn_once(f"attn_backend uses the slower torch backward pass (not triton: {cause})")
        return torch_backward

    from attn_backend.kernels.triton_backward.run import backward

    return backward
