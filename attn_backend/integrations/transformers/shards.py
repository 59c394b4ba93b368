"""What a layer's attention needs under context parallelism."""

from __future__ import annotations

from typing import Any

import torch

from attn_backend.integrations.transformers import layouts
from attn_backend.integrations.transformers.masks import LazyMask
from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import CoreFactory
from attn_backend.parallel.transport import Transport

Tensor = torch.Tensor

MARK = "_attn_backend_sees_a_shard"
"""The attribute of each module that must not attend without `Shards`."""


class Shards:
    """Of one forward pass. It travels as a keyword, so a checkpointed layer gets it again."""

    def __init__(
        self, core: CoreFactory, cu_seqlens: Tensor | None, targets: Tensor | None, count: Any
    ) -> None:
        self._core, self._cu_seqlens = core, cu_seqlens
        self.targets, self.count = targets, count
        self._voters: Transport | None = None

    def expect_packed_masks(self, transport: Transport) -> None:
        """Only some models keep documents apart by their positions. Check at the first layer."""
        self._voters = transport

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
        sinks: Tensor | None,
        softcap: float,
    ) -> Tensor:
        """`mask` is of the shard alone, which cuts documents short, so only its window is used."""
        layout = mask.restated if isinstance(mask, LazyMask) and mask.made is None else None
        if not isinstance(layout, layouts.Padded | layouts.Packed) or layout.window[1] != 0:
            raise refusal("a layer's mask is not a causal window")
        if self._voters is not None:
            # One rank's positions may run on unbroken by chance.
            votes = self._voters.share_numbers([int(isinstance(layout, layouts.Packed))])
            if [1] not in votes:
                raise refusal(
                    "the model does not keep documents apart by position_ids; pass cu_seq_lens_q "
                    "and cu_seq_lens_k too"
                )
            self._voters = None
        config = AttentionConfig(
            q_heads=q.shape[2],
            kv_heads=k.shape[2],
            head_size=q.shape[3],
            value_size=v.shape[3],
            softmax_scale=scale,
            window_size_left=layout.window[0],
            softcap=softcap,
            sinks=sinks is not None,
        )
        if self._cu_seqlens is None:
            return self._core(config)(q, k, v, sinks=sinks)
        cu_seqlens = self._cu_seqlens.to(q.device)
        return self._core(config)(q[0], k[0], v[0], cu_seqlens=cu_seqlens, sinks=sinks)[None]


def refusal(cause: str) -> ValueError:
    return ValueError(f"attn_backend cannot spread this over the ranks: {cause}")
