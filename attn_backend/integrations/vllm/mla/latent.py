"""Plan attention on the cache as it is: one KV head, whose V is the leading columns of its K."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from attn_backend.integrations.vllm.context_parallel_shard import Shard
from attn_backend.integrations.vllm.limits import build_plan, covers, plan_limits
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Problem

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class LeadingRequests(NamedTuple):
    """The requests at the front of a step, which attend on the latent cache."""

    batch: Batch
    tokens: int
    longest_query: int


class LatentPlanner:
    def __init__(
        self,
        problem: Problem,
        longest_query: int | None,
        request_scales: torch.Tensor,
        config: VllmConfig,
    ) -> None:
        """`longest_query` bounds the requests that come here; None if all of them do."""
        self.scales = request_scales
        distinct = dict.fromkeys(
            replace(limits, query_len=limits.query_len or longest_query)
            for limits in plan_limits(config)
        )
        self._plans = [build_plan(problem, each, config, self.scales.device) for each in distinct]

    def update(self, leading: LeadingRequests) -> Plan:
        plan = next(plan for plan in self._plans if covers(plan.limits, leading.longest_query))
        plan.update(leading.batch)
        return plan


class ShardedLatentPlanner:
    """The same over one rank's shard, where each query token is a request of its own.

    A causal mask moves one key for each query, but successive tokens lie on different ranks.
    """

    def __init__(
        self,
        problem: Problem,
        longest_query: int | None,
        request_scales: torch.Tensor,
        config: VllmConfig,
        shard: Shard,
    ) -> None:
        assert problem.page_size is not None
        widest, device = plan_limits(config)[-1], request_scales.device
        rows = min(widest.tokens, widest.requests * (longest_query or widest.tokens))
        pages = -(-config.model_config.max_model_len // (problem.page_size * shard.ranks))
        self.scales = request_scales.new_ones(rows)
        self._request_scales = request_scales
        self._shard = shard
        self._rows = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._table = self._rows.new_zeros(rows, pages)
        self._plan = build_plan(
            problem, replace(widest, requests=rows, query_len=1), config, device
        )

    def update(self, leading: LeadingRequests) -> Plan:
        """It reads lengths on the device alone, so a graph can capture it."""
        batch = leading.batch
        assert batch.cu_seqlens_q is not None and batch.seqused_k is not None
        assert batch.block_table is not None
        count = min(leading.tokens, len(self.scales))  # Any beyond these are padding.
        rows, ends = self._rows[:count], batch.cu_seqlens_q[1 : batch.requests + 1]
        owners = torch.searchsorted(ends, rows, right=True).clamp_(max=batch.requests - 1)
        to_end = ends[owners] - rows
        visible = (batch.seqused_k[owners] - to_end + 1).clamp_(min=0) * (to_end > 0)
        pages = min(self._table.shape[1], batch.block_table.shape[1])
        self._table[:count, :pages] = batch.block_table[owners, :pages]
        self.scales[:count] = self._request_scales[owners]
        self._plan.update(
            Batch(
                requests=count,
                cu_seqlens_q=self._rows,
                seqused_k=self._shard.held(visible),
                block_table=self._table,
            )
        )
        return self._plan
