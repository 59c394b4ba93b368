"""Bidirectional attention within images, as a second launch over their tokens.

A token of an image sees all that a causal token would, and the rest of its image. So each image
is a request of its own: its queries, the keys up to its end, and no bound on the right. These rows
then replace those of the causal launch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attn_backend.integrations.vllm.limits import build_route, plan_limits
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Problem, Scoring

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata


class _Span(NamedTuple):
    request: int
    first_row: int
    rows: int
    keys: int


class SpanStep(NamedTuple):
    launches: Mapping[str, tuple[Plan, Scoring]]
    rows: torch.Tensor  # int32 [tokens of images]: their rows in the step's q

    def run(
        self, layer_name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor
    ) -> None:
        if (launch := self.launches.get(layer_name)) is None:
            return
        plan, scoring = launch
        # A plan would zero any rows between its requests, so the images' rows are gathered.
        gathered = q.view(torch.uint8).index_select(0, self.rows).view(q.dtype)
        result = out.new_empty(len(self.rows), *out.shape[1:])
        plan.run(gathered, k, v, scoring, out=result)
        out[self.rows] = result


class ImageSpans:
    """One builder's plans for the images of a step."""

    def __init__(
        self,
        layers: Mapping[str, tuple[Problem, Scoring]],
        request_scales: torch.Tensor,
        config: VllmConfig,
        device: torch.device,
    ) -> None:
        limits = plan_limits(config)[-1]
        limits = replace(limits, requests=max(limits.tokens // 2, 1))
        self._request_scales = request_scales
        self._span_scales = request_scales.new_ones(limits.requests)
        unbounded = {
            name: (
                replace(problem, window=(problem.window[0], -1)),
                replace(scoring, request_scales=self._span_scales),
            )
            for name, (problem, scoring) in layers.items()
        }
        self._route = build_route(unbounded, limits, config, device)

    def update(self, common: CommonAttentionMetadata) -> SpanStep | None:
        """Plan the step's images, if it has any."""
        spans = _scheduled_spans(common)
        if not spans:
            return None
        requests, _, lengths, keys = zip(*spans, strict=True)
        rows = [np.arange(span.first_row, span.first_row + span.rows) for span in spans]
        parts: list[Any] = [requests, keys, np.cumsum([0, *lengths]), np.concatenate(rows)]
        packed = async_tensor_h2d(np.concatenate(parts, dtype=np.int32), self._span_scales.device)
        owners, seqused_k, cu_seqlens_q, all_rows = packed.split([len(part) for part in parts])
        torch.index_select(self._request_scales, 0, owners, out=self._span_scales[: len(spans)])
        batch = Batch(
            requests=len(spans),
            cu_seqlens_q=cu_seqlens_q,
            seqused_k=seqused_k,
            block_table=common.block_table_tensor.index_select(0, owners),
        )
        for plan in self._route.plans:
            plan.update(batch)
        return SpanStep(self._route.launches, all_rows)


def _scheduled_spans(common: CommonAttentionMetadata) -> list[_Span]:
    """The part of each image that this step computes. A lone row is right already."""
    if common.max_query_len == 1 or not any((common.mm_req_doc_ranges or {}).values()):
        return []
    edges = common.query_start_loc_cpu.tolist()
    # Exact during a prefill. Later it may be too large, which is still past every image.
    lengths = common.seq_lens_cpu_upper_bound.tolist()
    spans = []
    for request, images in common.mm_req_doc_ranges.items():
        cached = lengths[request] - (edges[request + 1] - edges[request])
        for first, last in images:
            start, stop = max(first, cached), min(last + 1, lengths[request])
            if stop - start > 1:
                spans.append(_Span(request, edges[request] + start - cached, stop - start, stop))
    return spans
