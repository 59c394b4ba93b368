"""The core that runs an installed flash-attn."""

from __future__ import annotations

from typing import Any

import torch

from attn_backend.kernels.cards import describe
from attn_backend.modes import refuse_transforms
from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import Core, Inputs, Packing, read_lengths
from attn_backend.nn.flash_providers import choose


class FlashCore(Core):
    """Takes the first build of flash-attn that suits the config and the current card."""

    def __init__(self, config: AttentionConfig, *, provider: str | None = None) -> None:
        super().__init__(config)
        device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
        self._provider = choose(describe(device), config, provider)
        self._varlen = self._provider.load()
        self.provider = self._provider.name

    def _attend(self, inputs: Inputs) -> torch.Tensor:
        refuse_transforms("FlashCore", **inputs._asdict())
        provider, q = self._provider, inputs.q
        learning = any(x is not None and x.requires_grad for x in inputs)
        if learning and torch.is_grad_enabled() and not provider.backward:
            raise ValueError(
                f"an input requires a gradient, and {provider.name} has no backward pass; "
                "call under torch.no_grad(), or use NativeCore"
            )
        if inputs.cu_seqlens is None:
            longest = q.shape[1]
            edges = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * longest
        else:
            edges = inputs.cu_seqlens
            longest = max(read_lengths(edges, len(q)), default=0)
        factors = {}
        if inputs.sinks is not None:
            factors[str(provider.sinks_keyword)] = inputs.sinks
        if inputs.alibi_slopes is not None:
            factors["alibi_slopes"] = inputs.alibi_slopes
        q, k, v = (x.flatten(0, -3) for x in inputs[:3])
        result = self._call(q, k, v, Packing(edges, edges, longest, self.config.window), **factors)
        out = result if isinstance(result, torch.Tensor) else result[0]
        return out.unflatten(0, inputs.q.shape[:-2])

    def attend_part(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse, *_ = self._call(q, k, v, packing, **{self._provider.lse_keyword: True})
        return out, lse

    def _call(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing, **extra: Any
    ) -> Any:
        provider = self._provider
        if self.config.softcap:
            extra["softcap"] = float(self.config.softcap)
        return self._varlen(
            q,
            k,
            v,
            cu_seqlens_q=packing.cu_seqlens_q,
            cu_seqlens_k=packing.cu_seqlens_k,
            max_seqlen_q=packing.longest,
            max_seqlen_k=packing.longest,
            softmax_scale=self.config.scale,
            causal=packing.window[1] == 0,
            window_size=tuple(provider.unbounded if n < 0 else n for n in packing.window),
            **dict(provider.fixed),
            **extra,
        )
