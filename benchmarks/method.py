"""How the kernel benchmark calls a kernel. The defaults are what an engine does."""

from __future__ import annotations

from dataclasses import dataclass

from attn_backend.spec import Limits
from benchmarks.cases import LONGEST_DECODE, PAGE_SIZE, Case

# `vllm serve`'s max_num_seqs and max_num_batched_tokens on an H100.
ENGINE_REQUESTS = 1024
ENGINE_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Method:
    page_size: int = PAGE_SIZE
    """Of the cases that do not name their own."""
    back_to_back: bool = False
    """Whether calls follow one another with no ordinary kernel between them."""
    batch_limits: bool = False
    """Whether our plan is sized for the batch at hand, and not for an engine."""

    def limits(self, case: Case) -> Limits:
        """An engine has a plan for its decodes, at their query length, and one for the rest."""
        requests, longest = len(case.requests), case.longest_query
        if case.layer.top_k:  # Each query is a request.
            tokens = case.tokens if self.batch_limits else max(ENGINE_TOKENS, case.tokens)
            return Limits(requests=tokens, tokens=tokens, query_len=1)
        if self.batch_limits:
            return Limits(requests=requests, tokens=case.tokens, query_len=longest)
        return Limits(
            requests=max(ENGINE_REQUESTS, requests),
            tokens=max(ENGINE_TOKENS, case.tokens),
            query_len=longest if longest <= LONGEST_DECODE else None,
        )

    def __str__(self) -> str:
        spacing = "calls back to back" if self.back_to_back else "an ordinary kernel between calls"
        limits = "the batch's own limits" if self.batch_limits else "an engine's limits"
        return f"pages of {self.page_size}, {spacing}, {limits}"


AS_AN_ENGINE = Method()
