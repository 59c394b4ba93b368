"""The core that runs PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import Core, Inputs, read_lengths


class SdpaCore(Core):
    """A packed batch takes one call per document, and a window or ALiBi takes a dense mask."""

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__(config)
        if config.sinks:
            raise ValueError("SdpaCore cannot honour sinks, which SDPA lacks; use NativeCore")
        if config.softcap:
            raise ValueError("SdpaCore cannot honour softcap, which SDPA lacks; use NativeCore")

    def _attend(self, inputs: Inputs) -> torch.Tensor:
        q, k, v = inputs[:3]
        if inputs.cu_seqlens is None:
            return self._attend_padded(q, k, v, inputs.alibi_slopes)
        lengths = read_lengths(inputs.cu_seqlens, len(q)) or (0,)
        documents = zip(*(x[None].split(list(lengths), 1) for x in (q, k, v)), strict=True)
        return torch.cat(
            [self._attend_padded(q, k, v, inputs.alibi_slopes)[0] for q, k, v in documents]
        )

    def _attend_padded(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slopes: torch.Tensor | None
    ) -> torch.Tensor:
        config, bias = self.config, None
        if slopes is not None or config.window_size_left >= 0:
            bias = self._bias(q, slopes)
        return scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=bias,
            is_causal=config.causal and bias is None,
            scale=config.scale,
            enable_gqa=config.q_heads != config.kv_heads,
        ).transpose(1, 2)

    def _bias(self, q: torch.Tensor, slopes: torch.Tensor | None) -> torch.Tensor:
        """A mask [seq, seq], or with `slopes` what to add to the logits [1, heads, seq, seq]."""
        positions = torch.arange(q.shape[1], device=q.device)
        behind = positions[:, None] - positions
        visible = torch.ones_like(behind, dtype=torch.bool)
        if self.config.causal:
            visible &= behind >= 0
        if self.config.window_size_left >= 0:
            visible &= behind <= self.config.window_size_left
        if slopes is None:
            return visible
        return (-slopes[None, :, None, None] * behind.abs()).where(visible, -torch.inf).to(q.dtype)
