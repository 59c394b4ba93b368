"""What a backward pass reads and writes, and how it treats very large logits.

A backward pass rebuilds a weight as `exp(logit - lse)`. That fails for large logits: at 1e9 the
LSE's own rounding is 32, and the forward pass may have summed q·k in another order. So a row whose
LSE is beyond `LARGE_LSE` is *renormalised*: one more pass over its keys finds the maximum and the
sum of the backward pass's own logits, and the weights come from those.

The given LSE then only says how much of the row's weight these keys hold, since in ring attention
it covers other keys too. If the two LSEs agree within `logit_noise`, they hold all of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

LARGE_LSE = 256.0
"""Up to here, float32's rounding moves a weight by less than float16's does."""


def logit_noise(head_size: int) -> float:
    """How far two float32 computations of an LSE can differ, over `scale |q| |k| + |lse|`."""
    return max(head_size, 16) * 2.0**-24


class Gradients(NamedTuple):
    """Each has the shape of the operand that it is named for.

    The results, from `q` to `sinks`, are contiguous, and start with any values.
    """

    out: torch.Tensor
    lse: torch.Tensor | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    delta: torch.Tensor
    """Like the LSE: `out · d_out - d_lse`. A logit's gradient is `weight * (v · d_out - delta)`."""
    sinks: torch.Tensor | None = None
    """In float32, if it is wanted."""
    deterministic: bool = True
    """Whether the sums must have a fixed order."""

    def clear(self) -> None:
        """For a backward pass that skips the tokens which have no part in the result."""
        for result in (self.q, self.k, self.v, self.delta, self.sinks):
            if result is not None:
                result.zero_()

    def fill_sinks(self, scoring: Scoring, operands: Operands) -> None:
        """From `delta`, for a backward pass that has no kernel for it."""
        if self.sinks is not None:
            assert scoring.sinks is not None and operands.lse is not None
            self.sinks.copy_(sink_gradient(scoring.sinks, operands.lse, self.delta))


def sink_gradient(sinks: torch.Tensor, lse: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    """A sink is a key whose value is 0, so its logit's gradient is its weight times `-delta`."""
    weights = (sinks.unsqueeze(1) - lse.nan_to_num(torch.nan, torch.inf, torch.inf)).exp()
    return -(weights * delta).sum((0, 2) if lse.dim() == 3 else 1).to(sinks.dtype)


Backward = Callable[[Problem, Limits, Batch, Scoring, Operands, Gradients], None]
