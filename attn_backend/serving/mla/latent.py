"""Plan attention on the cache as it is: one KV head, whose V is the leading columns of its K."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from attn_backend.serving.context_parallel import Shard
from attn_backend.serving.plans import Launches, Layers, PlanSet, StepPlanner
from attn_backend.serving.settings import EngineSettings
from attn_backend.spec import Batch


class LatentRequests(NamedTuple):
    """The requests at the front of a step, which attend on the latent cache."""

    batch: Batch
    tokens: int
    longest_query: int


class LatentPlanner:
    def __init__(self, layers: Layers, max_query_len: int | None, settings: EngineSettings) -> None:
        """`max_query_len` bounds the requests that come here; None if all of them do."""
        limits = dict.fromkeys(
            replace(each, query_len=each.query_len or max_query_len)
            for each in settings.step_limits
        )
        self._planner = StepPlanner(layers, limits, settings)

    def update(self, requests: LatentRequests) -> Launches:
        return self._planner.update(requests.batch, requests.longest_query).launches


class ShardedLatentPlanner:
    """The same over one rank's shard, where each query token is a request of its own.

    A causal mask shows each query one more key than the last. That does not hold within a shard,
    since successive tokens lie on different ranks.
    """

    def __init__(
        self,
        layers: Layers,
        max_query_len: int | None,
        settings: EngineSettings,
        shard: Shard,
        request_scales: torch.Tensor,
        max_pages: int,
    ) -> None:
        """`max_pages` is the most block table entries that a request uses."""
        tokens = settings.max_tokens
        rows = min(tokens, settings.max_requests * (max_query_len or tokens))
        self._shard = shard
        self._request_scales = request_scales
        self._row_scales = request_scales.new_ones(rows)
        self._rows = torch.arange(rows + 1, dtype=torch.int32, device=settings.device)
        self._table = self._rows.new_zeros(rows, max_pages)
        by_row = {key: layer.with_request_scales(self._row_scales) for key, layer in layers.items()}
        limits = replace(settings.mixed_limits, requests=rows, query_len=1)
        self._plans = PlanSet(by_row, limits, settings)

    def update(self, requests: LatentRequests) -> Launches:
        """It reads lengths on the device alone, so a graph can capture it."""
        batch = requests.batch
        assert batch.cu_seqlens_q is not None and batch.seqused_k is not None
        assert batch.block_table is not None
        count = min(requests.tokens, len(self._row_scales))  # Any beyond these are padding.
        rows, ends = self._rows[:count], batch.cu_seqlens_q[1 : batch.requests + 1]
        owners = torch.searchsorted(ends, rows, right=True).clamp_(max=batch.requests - 1)
        to_end = ends[owners] - rows
        visible = (batch.seqused_k[owners] - to_end + 1).clamp_(min=0) * (to_end > 0)
        pages = min(self._table.shape[1], batch.block_table.shape[1])
        self._table[:count, :pages] = batch.block_table[owners, :pages]
        self._row_scales[:count] = self._request_scales[owners]
        self._plans.update(
            Batch(
                requests=count,
                cu_seqlens_q=self._rows,
                seqused_k=self._shard.local_lengths(visible),
                block_table=self._table,
            )
        )
        return self._plans.launches
