"""Merge any number of finished results, each an output and its LSE, in differentiable ops."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def merge_parts(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    stacked = torch.stack(list(lses))
    unused = stacked.isneginf()
    keyless = unused.all(0)
    stacked = stacked.masked_fill(keyless, 0)  # Or such a row's weights and gradients are NaN.
    merged = outs[0].new_zeros((), dtype=torch.float32)
    for out, weight, absent in zip(outs, stacked.softmax(0), unused, strict=True):
        merged = merged + weight.mT[..., None] * out.masked_fill(absent.mT[..., None], 0)
    lse = stacked.logsumexp(0).masked_fill(keyless, -torch.inf)
    return merged.to(outs[0].dtype).contiguous(), lse
