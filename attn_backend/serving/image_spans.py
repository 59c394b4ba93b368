"""Bidirectional attention within images, as a second launch over their tokens.

A token of an image sees all that a causal token would, and the rest of its image. So each image
is a request of its own: its queries, the keys up to its end, and no bound on the right. These rows
then replace those of the causal launch.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from attn_backend.serving.plans import Launches, Layers, PlanSet
from attn_backend.serving.settings import EngineSettings
from attn_backend.serving.transfer import int32_on
from attn_backend.spec import Batch

Images = Mapping[int, Iterable[tuple[int, int]]]
"""By request of the batch, the first and last position of each of its images."""


class _Span(NamedTuple):
    request: int
    first_row: int
    rows: int
    keys: int


class ImageStep(NamedTuple):
    launches: Launches
    rows: torch.Tensor  # int32 [tokens of images]: their rows in the step's q

    def run(
        self, layer: Hashable, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor
    ) -> None:
        if (launch := self.launches.get(layer)) is None:
            return
        plan, scoring = launch
        # A plan would zero any rows between its requests, so the images' rows are gathered.
        gathered = q.view(torch.uint8).index_select(0, self.rows).view(q.dtype)
        result = out.new_empty(len(self.rows), *out.shape[1:])
        plan.run(gathered, k, v, scoring, out=result)
        out[self.rows] = result


class ImagePlanner:
    def __init__(
        self, layers: Layers, request_scales: torch.Tensor, settings: EngineSettings
    ) -> None:
        """`layers` are the causal ones that see images whole."""
        most_spans = max(settings.max_tokens // 2, 1)  # A span has at least two rows.
        self._request_scales = request_scales
        self._span_scales = request_scales.new_ones(most_spans)
        unbounded = {
            key: each.with_window(each.problem.window[0], -1).with_request_scales(self._span_scales)
            for key, each in layers.items()
        }
        limits = replace(settings.mixed_limits, requests=most_spans)
        self._plans = PlanSet(unbounded, limits, settings)

    def update(
        self,
        images: Images,
        query_starts: Sequence[int],
        seq_lens: Sequence[int],
        block_table: torch.Tensor,
    ) -> ImageStep | None:
        """Plan the images that this step computes, if any.

        `seq_lens` must be exact during a prefill. Later any length past the last image will do.
        """
        spans = list(_scheduled_spans(images, query_starts, seq_lens))
        if not spans:
            return None
        requests, _, lengths, keys = zip(*spans, strict=True)
        rows = [np.arange(span.first_row, span.first_row + span.rows) for span in spans]
        owners, seqused_k, cu_seqlens_q, all_rows = int32_on(
            block_table.device, requests, keys, np.cumsum([0, *lengths]), np.concatenate(rows)
        )
        torch.index_select(self._request_scales, 0, owners, out=self._span_scales[: len(spans)])
        self._plans.update(
            Batch(
                requests=len(spans),
                cu_seqlens_q=cu_seqlens_q,
                seqused_k=seqused_k,
                block_table=block_table.index_select(0, owners),
            )
        )
        return ImageStep(self._plans.launches, all_rows)


def _scheduled_spans(
    images: Images, query_starts: Sequence[int], seq_lens: Sequence[int]
) -> Iterator[_Span]:
    """The part of each image that is in this step. The causal launch gets a single row right."""
    for request, ranges in images.items():
        first_row, length = query_starts[request], seq_lens[request]
        cached = length - (query_starts[request + 1] - first_row)
        for first, last in ranges:
            start, stop = max(first, cached), min(last + 1, length)
            if stop - start > 1:
                yield _Span(request, first_row + start - cached, stop - start, stop)
