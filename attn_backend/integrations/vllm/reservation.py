"""Make the plans' scratch show in vLLM's memory profile.

By default vLLM sizes the cache from what is free after warm-up, when the plans exist. Without
its extensible cache it goes by a trial pass that comes before them. For that pass, layers hold
stand-ins: as many plans as the builders will make.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.ubatch_utils import get_num_ubatches

from attn_backend.integrations.vllm.settings import engine_settings
from attn_backend.plan import Plan
from attn_backend.spec import Problem


def stand_in_plans(layer: Any, config: VllmConfig, device: torch.device) -> list[Plan]:
    """The plans of `layer`'s cache group if it is that group's first layer, and otherwise none."""
    cache = config.cache_config
    if cache.enable_extensible_kv_cache or cache.kv_cache_memory_bytes is not None:
        return []
    alike: defaultdict[Problem, list[Any]] = defaultdict(list)
    for other in config.compilation_config.static_forward_context.values():
        if isinstance(getattr(other, "impl", None), type(layer.impl)):
            alike[other.impl.problem(other, cache.block_size)].append(other)
    # vLLM cuts the layers of each kind into groups as large as the rarest kind.
    group_size = min(map(len, alike.values()))
    problem = layer.impl.problem(layer, cache.block_size)
    if layer not in alike[problem][::group_size]:
        return []
    settings, builders = engine_settings(config, device), get_num_ubatches(config.parallel_config)
    return [settings.build_plan(problem, limits) for limits in settings.step_limits * builders]
