"""Plan each step once, for all the layers that share a block table."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from attn_backend.serving.settings import EngineSettings
from attn_backend.serving.writing_plan import WritingPlan
from attn_backend.spec import UNBOUNDED, Batch, Limits, Problem, Scoring


class LayerSpec(NamedTuple):
    """What a layer asks of the kernels."""

    problem: Problem
    scoring: Scoring

    def with_window(self, left: int, right: int) -> LayerSpec:
        return self._replace(problem=replace(self.problem, window=(left, right)))

    def with_request_scales(self, scales: torch.Tensor) -> LayerSpec:
        """For a batch whose rows are not the engine's requests. An unscaled layer stays so."""
        if self.scoring.request_scales is None:
            return self
        return self._replace(scoring=replace(self.scoring, request_scales=scales))


Layers = Mapping[Hashable, LayerSpec]
"""By whatever the engine knows a layer by, such as its name."""
Launches = Mapping[Hashable, tuple[WritingPlan, Scoring]]
"""By the same keys, the plan that a layer runs and the scoring that it passes."""


class PlanSet:
    """One plan for each distinct problem among the layers, all with the same limits."""

    def __init__(self, layers: Layers, limits: Limits, settings: EngineSettings) -> None:
        problems = dict.fromkeys(layer.problem for layer in layers.values())
        plans = {problem: settings.build_plan(problem, limits) for problem in problems}
        self._plans = list(plans.values())
        self._savings = settings.savings
        sharing = (plan for plan in self._plans if plan.problem.share_prefixes)
        self._metered = next((plan for plan in sharing if plan.problem.window[0] < 0), None)
        self.launches: Launches = {
            key: (plans[layer.problem], layer.scoring) for key, layer in layers.items()
        }

    def take_over_writes(self) -> None:
        for plan in self._plans:
            plan.take_over_writes()

    def update(self, batch: Batch) -> None:
        for plan in self._plans:
            plan.update(batch)
        if self._savings is not None and self._metered is not None:
            self._savings.observe(self._metered, batch)


class StepPlanner:
    """Compiles and allocates when it is built. After that a step is one launch for each problem."""

    def __init__(self, layers: Layers, limits: Iterable[Limits], settings: EngineSettings) -> None:
        """`limits` are in ascending order of `query_len`."""
        self._choices = [
            (each.query_len or UNBOUNDED, PlanSet(layers, each, settings)) for each in limits
        ]

    def take_over_writes(self) -> None:
        """Let each plan store its steps' new tokens, if its kernel can."""
        for _, plans in self._choices:
            plans.take_over_writes()

    def update(self, batch: Batch, longest_query: int) -> PlanSet:
        """Plan `batch` on the first plans that cover its longest query, and return those."""
        for query_len, plans in self._choices:
            if longest_query <= query_len:
                plans.update(batch)
                return plans
        raise ValueError(f"no plan takes a query of {longest_query} rows")


def self_attention_batch(requests: int, cu_seqlens: torch.Tensor) -> Batch:
    """A packed batch in which each request's keys are its own new tokens."""
    return Batch(requests=requests, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
