"""Split a step between MLA's two forms: latent for short queries, and expanded for long ones."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from attn_backend.serving.context_parallel import Shard
from attn_backend.serving.mla.latent import LatentRequests
from attn_backend.serving.settings import EngineSettings
from attn_backend.spec import Batch

LONGEST_LATENT_QUERY = 128
"""For each head, a latent key costs 1,088 products per query. An expanded one costs 320, after
131,072 to project it. The two meet at 170 queries."""


def max_latent_query_len(shard: Shard, settings: EngineSettings) -> int:
    """Decodes are always latent, since only that form can be captured in a graph."""
    # Over a shard, each of a request's queries would read the keys again.
    worthwhile = LONGEST_LATENT_QUERY if shard.ranks == 1 else 1
    return max(worthwhile, settings.max_decode_query_len)


def latent_requests(
    batch: Batch,
    tokens: int,
    longest_query: int,
    query_starts: torch.Tensor,
    max_query_len: int | None,
) -> LatentRequests:
    """Those ahead of the first query longer than `max_query_len`; with None, all of them.

    `query_starts` is `batch.cu_seqlens_q` on the host. The engine should put short queries first.
    """
    if max_query_len is not None and longest_query > max_query_len:
        starts = query_starts.numpy()[: batch.requests + 1]
        lengths = np.diff(starts)
        if (too_long := lengths > max_query_len).any():
            count = int(too_long.argmax())
            batch, tokens = replace(batch, requests=count), int(starts[count])
        longest_query = int(lengths[: batch.requests].max(initial=1))
    return LatentRequests(batch, tokens, longest_query)
