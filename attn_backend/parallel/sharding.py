"""Cut a batch into the ranks' shards, and put it together again."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from attn_backend.checks import AtLeast, as_tensor, check_tensor
from attn_backend.modes import refuse_transforms
from attn_backend.nn.core import read_lengths
from attn_backend.parallel.agreement import Claim, agree
from attn_backend.parallel.transport import Transport
from attn_backend.parallel.zigzag import Zigzag, zigzag


def shard(
    whole: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """This rank's tokens of [batch, seq, ...], or of [tokens, ...] with `cu_seqlens`.

    It sends nothing. Shard hidden states, positions and labels alike.
    """
    _check_batch("whole", whole, cu_seqlens)
    transport, padded = Transport(group), cu_seqlens is None
    lengths = (whole.shape[1],) if cu_seqlens is None else read_lengths(cu_seqlens, len(whole))
    tokens = zigzag(lengths, transport.ranks, padded).tokens[transport.rank]
    return whole.index_select(1 if padded else 0, tokens.to(whole.device))


def gather(
    part: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """The inverse of `shard`, on every rank.

    Each rank is taken to compute the same loss from it, so a rank's gradient is its own rows'.
    """

    def claim() -> Claim:
        _check_batch("part", part, cu_seqlens)
        refuse_transforms("gather", part=part)
        return Claim(part, cu_seqlens, "gather")

    transport = Transport(group)
    cut = agree(transport, claim)
    if not cut.padded:
        return _Gather.apply(part, transport, cut)
    whole = _Gather.apply(part.flatten(0, 1), transport, cut)
    # An empty batch has no document to take the length from.
    lengths = cut.lengths or [sum(held for (held,) in transport.share_numbers([part.shape[1]]))]
    return whole.unflatten(0, (len(part), lengths[0]))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, transport: Transport, cut: Zigzag) -> torch.Tensor:
        ctx.tokens = cut.tokens[transport.rank]
        copies = part.expand(transport.ranks, *part.shape).flatten(0, 1)
        shards = transport.all_to_all(copies, [len(part)] * transport.ranks, cut.sizes)
        return shards[cut.by_token.to(part.device)]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradients[0][ctx.tokens.to(gradients[0].device)], None, None


def _check_batch(name: str, batch: torch.Tensor, cu_seqlens: torch.Tensor | None) -> None:
    if as_tensor(name, batch).dim() < (2 if cu_seqlens is None else 1):
        raise ValueError(
            f"{name} has shape {list(batch.shape)}; it must be [batch, seq, ...], or "
            "[tokens, ...] with cu_seqlens"
        )
    if cu_seqlens is not None:
        device = as_tensor("cu_seqlens", cu_seqlens).device
        check_tensor("cu_seqlens", cu_seqlens, (torch.int32,), device, (AtLeast(1),))
