"""What a backward pass reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring


class Gradients(NamedTuple):
    """Each has the shape of the operand that it is named for. The last four start as zeros."""

    out: torch.Tensor
    lse: torch.Tensor | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    delta: torch.Tensor
    """Like the LSE: `out · d_out - d_lse`. A logit's gradient is `weight * (v · d_out - delta)`."""


Backward = Callable[[Problem, Limits, Batch, Scoring, Operands, Gradients], None]
