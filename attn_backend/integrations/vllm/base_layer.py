"""What the ordinary, context-parallel and MLA layers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from attn_backend.integrations.vllm.caches import storage
from attn_backend.integrations.vllm.support import check_settings, serving_family
from attn_backend.serving.cache import PagedCache
from attn_backend.spec import FP8_CACHES, Problem, Scoring


class BaseLayer(ABC):
    """An `impl`, in vLLM's words. `layer` is always the module of vLLM's that holds it."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        *,
        cached: bool = True,
    ) -> None:
        self._config = get_current_vllm_config()
        check_settings(self._config)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.cached = cached

        self._device = torch.empty(0, device=self._config.device_config.device).device
        self._model_dtype = torch.get_default_dtype()
        stored_as = kv_cache_dtype if cached else "auto"
        self._cache_dtype, self._kv_format = storage(stored_as, self._model_dtype)
        self._has_descales = self._cache_dtype in FP8_CACHES
        # vLLM resets the attribute of this name when it frees a cache, as it does after profiling.
        self._kv_view_cache: PagedCache | None = None

    @abstractmethod
    def problem(self, layer: Any, page_size: int) -> Problem:
        """Attention over the cache. vLLM settles the page size only after construction."""

    @abstractmethod
    def scoring(self, layer: Any, request_scales: torch.Tensor | None) -> Scoring:
        """The factors that go with `problem`."""

    @abstractmethod
    def warm_up(self, layer: Any, page_size: int) -> None:
        """Compile what the layer launches besides its plans, which are about to be built."""

    def _check_served(self, *problems: Problem) -> None:
        """Called during construction, so that a refusal comes before any weight is loaded."""
        for problem in problems:
            serving_family(problem, self._device)

    def _empty_page(self, *shape: int) -> torch.Tensor:
        """A cache of one page, to compile a write with."""
        return torch.empty(1, *shape, dtype=self._cache_dtype, device=self._device)
