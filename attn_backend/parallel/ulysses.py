"""Ulysses: trade all heads of some tokens for some heads of all tokens, attend, and trade back."""

from __future__ import annotations

from dataclasses import replace
from math import gcd

import torch
import torch.distributed as dist

from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import CoreFactory, Inputs
from attn_backend.nn.native import NativeCore
from attn_backend.parallel.core import ParallelCore
from attn_backend.parallel.zigzag import Zigzag


class UlyssesCore(ParallelCore):
    """`core` is called once, with the config of this rank's heads, to build the local core."""

    def __init__(
        self,
        config: AttentionConfig,
        core: CoreFactory = NativeCore,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(config, group)
        rank, ranks = self._transport.rank, self._transport.ranks
        if config.q_heads % ranks:
            raise ValueError(
                f"UlyssesCore cannot share {config.q_heads} query heads equally among {ranks} "
                "ranks; use RingCore"
            )
        heads, group_size = config.q_heads // ranks, config.q_heads // config.kv_heads
        # A KV head whose query heads lie on several ranks is repeated until each has whole groups.
        local_group_size = gcd(heads, group_size)
        self._kv_copies = group_size // local_group_size
        self._heads = slice(rank * heads, (rank + 1) * heads)
        self.local = core(replace(config, q_heads=heads, kv_heads=heads // local_group_size))

    def _attend_shard(self, inputs: Inputs, cut: Zigzag) -> torch.Tensor:
        transport, device = self._transport, inputs.q.device
        ranks, held = transport.ranks, len(inputs.q)
        q, k, v = inputs[:3]
        if self._kv_copies > 1:
            k, v = (x.repeat_interleave(self._kv_copies, dim=1) for x in (k, v))

        # One transfer carries all three, as [ranks, tokens, the columns of that rank's heads].
        parts = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]
        outgoing = torch.cat([part.flatten(2) for part in parts], dim=2).flatten(0, 1)
        whole = transport.all_to_all(outgoing, [held] * ranks, cut.sizes)
        whole = whole.index_select(0, cut.by_token.to(device))
        if cut.padded:
            whole = whole.unflatten(0, (len(cut.lengths), max(cut.lengths, default=0)))
        columns = whole.split([part.shape[2:].numel() for part in parts], dim=-1)
        q, k, v = (x.unflatten(-1, part.shape[2:]) for x, part in zip(columns, parts, strict=True))

        sinks, slopes = (
            None if x is None else x[self._heads] for x in (inputs.sinks, inputs.alibi_slopes)
        )
        out = self.local(q, k, v, cu_seqlens=inputs.cu_seqlens, sinks=sinks, alibi_slopes=slopes)

        out = out.flatten(0, -3).index_select(0, cut.by_rank.to(device))
        out = transport.all_to_all(out, cut.sizes, [held] * ranks)
        return out.unflatten(0, (ranks, held)).transpose(0, 1).flatten(1, 2)
