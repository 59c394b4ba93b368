"""Hand each request's softmax scale factor to the kernel, in a tensor that graphs can keep."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata


class BatchFactors(NamedTuple):
    factors: np.ndarray  # float32 [requests], in the batch's order
    first_tokens: np.ndarray  # [requests]: where each request's queries start


being_built: ContextVar[BatchFactors | None] = ContextVar("batch_factors", default=None)
"""Set while vLLM builds the metadata of a batch in which some request has a factor."""


class RequestScales:
    """A metadata builder's factors, one for each row of its batch."""

    def __init__(self, rows: int, device: torch.device, *, cut_requests: bool = False) -> None:
        """With `cut_requests` a row is a run of one request's tokens, not the whole request."""
        self.tensor = torch.ones(rows, dtype=torch.float32, device=device)
        self._cut_requests = cut_requests
        self._held: np.ndarray | None = None  # None while the tensor is all ones

    def for_layer(self, layer: Any) -> torch.Tensor | None:
        """What goes in `layer`'s `Scoring.request_scales`.

        A drafter keeps its own scale, since its graphs replay with no build to refresh them. The
        target still verifies every token.
        """
        return None if layer.is_draft_layer else self.tensor

    def refresh(self, common: CommonAttentionMetadata) -> None:
        """Call it in every `build`. It launches a copy only if some row's factor has changed."""
        batch = being_built.get()
        if batch is None:
            if self._held is not None:
                self.tensor.fill_(1.0)
                self._held = None
            return
        factors = batch.factors
        if self._cut_requests:
            starts = common.query_start_loc_cpu.numpy()[: common.num_reqs]
            factors = factors[np.searchsorted(batch.first_tokens, starts, side="right") - 1]
        if self._held is None or not np.array_equal(factors, self._held):
            # Rows beyond these keep stale factors, which only padding reads.
            async_tensor_h2d(factors, out=self.tensor[: len(factors)])
            self._held = factors
