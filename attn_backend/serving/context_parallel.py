"""Decode context parallelism: each rank of a group caches a shard of every request's tokens.

In an ordinary layer a rank attends its own heads to the step's new tokens, and all the group's
heads to its shard of the earlier ones, the context. The ranks combine the latter, and each merges
the two. Sinks go with the new tokens, which a head sees on one rank only, and so count once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from attn_backend.serving.plans import (
    Launches,
    Layers,
    LayerSpec,
    StepPlanner,
    self_attention_batch,
)
from attn_backend.serving.settings import EngineSettings
from attn_backend.spec import Batch


@dataclass(frozen=True)
class Shard:
    """Tokens go to the ranks round-robin, `interleave` at a time, and each rank pages its own.

    All ranks have the same block table, so one entry stands for `ranks` pages' worth of tokens.
    """

    ranks: int = 1
    rank: int = 0
    interleave: int = 1
    all_gather: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Concatenates the ranks' tensors along dimension 1. One rank needs none."""

    def local_lengths(self, lengths: torch.Tensor) -> torch.Tensor:
        """How many of each request's first `lengths` tokens this rank holds."""
        period = self.ranks * self.interleave
        remainder = (lengths % period - self.rank * self.interleave).clamp_(0, self.interleave)
        return lengths // period * self.interleave + remainder

    def gather(self, tokens: torch.Tensor) -> torch.Tensor:
        """All ranks' `tokens`, whole pages of them as [tokens, columns], in sequence order."""
        if self.ranks == 1:
            return tokens
        assert self.all_gather is not None
        return self.all_gather(tokens.unflatten(0, (-1, self.interleave))).flatten(0, 1)


def over_new_tokens(layer: LayerSpec) -> LayerSpec:
    """This rank's heads on the step's own keys, which are neither paged nor quantised."""
    problem, scoring = layer
    return LayerSpec(
        replace(problem, kv_dtype=problem.q_dtype, kv_format=None, page_size=None),
        replace(scoring, k_descale=None, v_descale=None),
    )


def over_context(layer: LayerSpec, ranks: int) -> LayerSpec:
    """The group's heads on this rank's shard, all of which precedes every query."""
    problem, scoring = layer
    return LayerSpec(
        replace(problem, q_heads=problem.q_heads * ranks, window=(-1, -1)),
        replace(scoring, sinks=None),
    )


class ShardedPlanner:
    """Plans both launches of ordinary layers."""

    def __init__(self, layers: Layers, shard: Shard, settings: EngineSettings) -> None:
        new_tokens = {key: over_new_tokens(layer) for key, layer in layers.items()}
        context = {key: over_context(layer, shard.ranks) for key, layer in layers.items()}
        self._shard = shard
        self._new_tokens = StepPlanner(new_tokens, settings.step_limits, settings)
        self._context = StepPlanner(context, settings.step_limits, settings)

    def update(self, batch: Batch, longest_query: int) -> tuple[Launches, Launches]:
        """The new tokens' launches and the context's. `batch` has the requests' whole lengths."""
        assert batch.cu_seqlens_q is not None and batch.seqused_k is not None
        starts = batch.cu_seqlens_q[: batch.requests + 1]
        own = self._new_tokens.update(self_attention_batch(batch.requests, starts), longest_query)
        earlier = (batch.seqused_k[: batch.requests] - starts.diff()).clamp_(min=0)
        local = replace(batch, seqused_k=self._shard.local_lengths(earlier))
        return own.launches, self._context.update(local, longest_query).launches
