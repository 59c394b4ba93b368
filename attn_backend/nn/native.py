"""The core that runs this package's kernels."""

from __future__ import annotations

import torch

from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import Core, Inputs, Packing
from attn_backend.ops import attention
from attn_backend.spec import MAX_HEAD_SIZE, MAX_VALUE_SIZE, check_count


class NativeCore(Core):
    """With `batch_invariant`, a row has the bits that a batch-invariant server gives it."""

    def __init__(
        self, config: AttentionConfig, *, batch_invariant: bool = False, deterministic: bool = True
    ) -> None:
        super().__init__(config)
        check_count("head_size", config.head_size, 1, MAX_HEAD_SIZE)
        check_count("value_size", config.out_size, 1, MAX_VALUE_SIZE)
        self.batch_invariant, self.deterministic = batch_invariant, deterministic

    def _attend(self, inputs: Inputs) -> torch.Tensor:
        return attention(
            inputs.q,
            inputs.k,
            inputs.v,
            cu_seqlens_q=inputs.cu_seqlens,
            cu_seqlens_k=inputs.cu_seqlens,
            softmax_scale=self.config.scale,
            window_size=self.config.window,
            softcap=self.config.softcap,
            sinks=inputs.sinks,
            alibi_slopes=inputs.alibi_slopes,
            batch_invariant=self.batch_invariant,
            deterministic=self.deterministic,
        )

    def attend_part(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return attention(
            q,
            k,
            v,
            cu_seqlens_q=packing.cu_seqlens_q,
            cu_seqlens_k=packing.cu_seqlens_k,
            max_seqlen_q=packing.longest,
            max_seqlen_k=packing.longest,
            softmax_scale=self.config.scale,
            window_size=packing.window,
            softcap=self.config.softcap,
            return_lse=True,
        )
