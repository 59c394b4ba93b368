"""Projections around a core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from attn_backend.nn.core import Core
from attn_backend.spec import check_count

Rotation = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class AttentionLayer(torch.nn.Module):
    """Owns the four projections and the sinks. Its state dict is the same over every core."""

    def __init__(
        self,
        hidden_size: int,
        core: Core,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size, 1)
        if not isinstance(core, Core):
            raise TypeError(f"core must be a Core, such as NativeCore(config), not {core!r}")
        config = core.config
        linear = partial(torch.nn.Linear, bias=bias, device=device, dtype=dtype)
        self.core = core
        self.q_proj = linear(hidden_size, config.q_heads * config.head_size)
        self.k_proj = linear(hidden_size, config.kv_heads * config.head_size)
        self.v_proj = linear(hidden_size, config.kv_heads * config.out_size)
        self.o_proj = linear(config.q_heads * config.out_size, hidden_size)
        self.sinks: torch.nn.Parameter | None = None
        if config.sinks:
            self.sinks = torch.nn.Parameter(torch.zeros(config.q_heads, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Initialise as a new layer does, as is needed after `to_empty`."""
        for projection in (self.q_proj, self.k_proj, self.v_proj, self.o_proj):
            projection.reset_parameters()
        if self.sinks is not None:
            torch.nn.init.zeros_(self.sinks)

    def forward(
        self,
        hidden: torch.Tensor,
        *,
        cu_seqlens: torch.Tensor | None = None,
        rotate: Rotation | None = None,
        alibi_slopes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend over [batch, seq, hidden], or over [tokens, hidden] with `cu_seqlens`.

        `rotate` maps q and k, each [..., heads, dim], to what the core gets: a rotary embedding
        or a norm goes there.
        """
        config = self.core.config
        q = self.q_proj(hidden).unflatten(-1, (config.q_heads, config.head_size))
        k = self.k_proj(hidden).unflatten(-1, (config.kv_heads, config.head_size))
        v = self.v_proj(hidden).unflatten(-1, (config.kv_heads, config.out_size))
        if rotate is not None:
            turned = rotate(q, k)
            if not isinstance(turned, Sequence) or len(turned) != 2:
                raise TypeError(f"rotate must return the pair (q, k), not {type(turned).__name__}")
            q, k = turned
        out = self.core(q, k, v, cu_seqlens=cu_seqlens, sinks=self.sinks, alibi_slopes=alibi_slopes)
        return self.o_proj(out.flatten(-2))
