"""Make sure that all ranks pose the same problem before any of them waits for data."""

from __future__ import annotations

from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

import torch

from attn_backend.nn.core import read_lengths
from attn_backend.parallel.transport import Transport
from attn_backend.parallel.zigzag import Zigzag, zigzag


class Claim(NamedTuple):
    """What one rank knows of a sharded batch."""

    shard: torch.Tensor  # [tokens, ...] with `cu_seqlens`, else [batch, seq, ...]
    cu_seqlens: torch.Tensor | None
    common: str  # whatever else must be the same on every rank


def agree(transport: Transport, make_claim: Callable[[], Claim]) -> Zigzag:
    """The batch's layout. Every rank raises if `make_claim` does on one, or if claims differ."""
    failure, lengths, batch, held = None, None, 1, 0
    try:
        shard, cu_seqlens, common = make_claim()
        if shard.is_meta:
            raise ValueError("the shard is on meta, so there is nothing to send; use a real device")
        if cu_seqlens is None:
            batch, held, *rest = shard.shape
            layout = f"a padded batch of {batch}"
        else:
            held, *rest = shard.shape
            lengths = read_lengths(cu_seqlens)
            layout = f"{len(lengths)} documents of {sum(lengths)} tokens ({_digest(lengths):x})"
        text = f"{layout}, tokens of {shard.dtype} {rest}, {common}"
    except (TypeError, ValueError) as error:
        failure, text = error, f"bad input ({error})"

    digests, shard_sizes = zip(*transport.share_numbers([_digest(text), held]), strict=True)
    if len(set(digests)) > 1:
        views = (f"rank {rank}: {view}" for rank, view in enumerate(transport.share_text(text)))
        raise ValueError("\n".join(["the ranks disagree:", *views])) from failure
    if failure is not None:
        raise failure

    padded = lengths is None
    cut = zigzag(
        (sum(shard_sizes),) * batch if lengths is None else lengths, transport.ranks, padded
    )
    if cut.sizes != [size * batch for size in shard_sizes]:
        raise ValueError(
            f"the ranks hold {[size * batch for size in shard_sizes]} tokens, but shard() gives "
            f"them {cut.sizes}; shard the batch with it, and pass the whole batch's cu_seqlens"
        )
    return cut


def _digest(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=7).digest())
