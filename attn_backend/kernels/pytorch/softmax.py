"""The online softmax's step, for working tensors whose last dimension is the keys."""

from __future__ import annotations

import torch

# A finite start for the running maximum keeps rows without keys free of inf - inf.
_LOWEST = torch.finfo(torch.float32).min


class OnlineSoftmax:
    """The largest logit so far of each row of `query`, and the sum of weights relative to it."""

    def __init__(self, query: torch.Tensor) -> None:
        self.row_max = query.new_full((*query.shape[:-1], 1), _LOWEST)
        self.row_sum = torch.zeros_like(self.row_max)

    def step(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The factor on all sums so far, and the weights, which overwrite `logits`."""
        new_max = torch.maximum(self.row_max, logits.amax(-1, keepdim=True))
        decay, weights = (self.row_max - new_max).exp_(), logits.sub_(new_max).exp_()
        self.row_max = new_max
        self.row_sum = self.row_sum * decay + weights.sum(-1, keepdim=True)
        return decay, weights

    def add_sinks(self, sinks: torch.Tensor) -> torch.Tensor:
        """A sink is a key whose value is 0, so only the factor on the sums so far comes back."""
        return self.step(sinks.float().expand_as(self.row_max).clone())[0]

    @property
    def lse(self) -> torch.Tensor:
        return self.row_max + self.row_sum.log()
