"""Which of a request's cached tokens a rank holds under decode context parallelism."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_dcp_group

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class Shard:
    """Tokens are dealt to the ranks in runs of `run`, and each rank packs its own into pages.

    All ranks have the same block table, so one entry stands for `ranks` pages' worth of tokens.
    """

    ranks: int = 1
    rank: int = 0
    run: int = 1

    @classmethod
    def of(cls, impl: Any, config: VllmConfig) -> Shard:
        """Ask once the cache is laid out, since vLLM may change the interleave until then."""
        if impl.dcp_world_size > 1:
            _check_drafter(config)
        run = config.parallel_config.cp_kv_cache_interleave_size
        return cls(impl.dcp_world_size, impl.dcp_rank, run)

    def held(self, lengths: torch.Tensor) -> torch.Tensor:
        """How many of each request's first `lengths` tokens are here."""
        deal = self.ranks * self.run
        last_deal = (lengths % deal - self.rank * self.run).clamp_(0, self.run)
        return lengths // deal * self.run + last_deal

    def whole(self, tokens: torch.Tensor) -> torch.Tensor:
        """Every rank's `tokens`, whole pages of them as [tokens, columns], in their first order."""
        if self.ranks == 1:
            return tokens
        runs = tokens.unflatten(0, (-1, self.run))
        return get_dcp_group().all_gather(runs, dim=1).flatten(0, 1)


def _check_drafter(config: VllmConfig) -> None:
    """vLLM builds a separate draft model for a whole cache, yet by default hands it a shard."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_decode_context_parallel_size == 1:
        return
    for layer in config.compilation_config.static_forward_context.values():
        impl = getattr(layer, "impl", None)
        if getattr(impl, "dcp_world_size", None) == 1 and layer.is_draft_layer:
            raise ValueError(
                "attn_backend cannot serve this draft model with --decode-context-parallel-size, "
                "since it would take its shard for the whole cache; add "
                '"draft_decode_context_parallel_size": 1 to --speculative-config.'
            )
