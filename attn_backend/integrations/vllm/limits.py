"""The plans that an engine's settings call for, narrowest first.

A step runs on the first plan whose `query_len` covers its longest query. A full CUDA graph keeps
the plan that it was captured with, while each replay updates the plan chosen for that step, so
the two choices must agree. A plan is therefore only offered if no graph can straddle its bound:

- A graph of uniform decodes is replayed at its own query length, so any bound is safe.
- Adaptive verification and microbatches replay a decode graph with shorter queries as well, so
  all decodes share one plan.
- `cudagraph_mode=FULL` replays one graph for decodes and prefills, so there is only the mixed plan.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import max_decode_query_len

from attn_backend.kernels import scratch
from attn_backend.plan import Plan
from attn_backend.spec import Limits, Problem, Scoring


class Route(NamedTuple):
    """How steps within `limits` are served: a plan for each distinct problem among the layers."""

    limits: Limits
    plans: list[Plan]
    launches: dict[str, tuple[Plan, Scoring]]


def plan_limits(config: VllmConfig) -> list[Limits]:
    """The decode plans' limits in ascending order, then the mixed plan's."""
    requests = config.scheduler_config.max_num_seqs
    # Even a step of few decodes may be padded to any captured size, or to another rank's. A
    # drafter's query blocks are not bound by the scheduler's token budget.
    tokens = max(
        config.scheduler_config.max_num_batched_tokens,
        config.compilation_config.max_cudagraph_capture_size or 0,
        requests * max_decode_query_len(config),
    )
    return [
        Limits(requests=requests, tokens=tokens, query_len=query_len)
        for query_len in (*_decode_query_lens(config), None)
    ]


def build_plan(problem: Problem, limits: Limits, config: VllmConfig, device: torch.device) -> Plan:
    """An engine's layers run one after another, so its plans share scratch. Microbatches do not."""
    owner = None if config.parallel_config.use_ubatching else id(config.compilation_config)
    with scratch.shared_by(owner):
        return Plan(problem, limits, device)


def build_route(
    layers: Mapping[str, tuple[Problem, Scoring]],
    limits: Limits,
    config: VllmConfig,
    device: torch.device,
) -> Route:
    distinct = dict.fromkeys(problem for problem, _ in layers.values())
    plans = {problem: build_plan(problem, limits, config, device) for problem in distinct}
    launches = {name: (plans[problem], scoring) for name, (problem, scoring) in layers.items()}
    return Route(limits, list(plans.values()), launches)


def covers(limits: Limits, max_query_len: int) -> bool:
    return limits.query_len is None or max_query_len <= limits.query_len


def _decode_query_lens(config: VllmConfig) -> list[int]:
    graphs_mix = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    if graphs_mix or envs.VLLM_BATCH_INVARIANT:
        return []
    speculation = config.speculative_config
    adaptive = speculation is not None and speculation.enable_adaptive_verification
    widest = max_decode_query_len(config)
    if adaptive or config.parallel_config.use_ubatching:
        return [widest]
    return sorted({1, widest})
