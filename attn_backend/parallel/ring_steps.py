"""What a rank sends, receives and computes at each step of the ring.

A core takes one window for all requests of a call, while the distance between two chunks differs
from document to document. So the part of a chunk that another one sees is cut into a rectangle,
which needs no mask, and a triangle, whose mask is the same at any distance.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

import torch

from attn_backend.nn.core import Packing
from attn_backend.parallel.zigzag import Zigzag, indices

Window = tuple[int, int]

_RECTANGLE: Window = (-1, -1)
_TRIANGLE: Window = (0, -1)  # The last query sees the last key alone, and each before it one more.


class Block(NamedTuple):
    """One call of the core. No row occurs twice in it, and every query sees a key."""

    queries: torch.Tensor  # rows of this rank's shard
    keys: torch.Tensor  # rows of the step's keys
    packing: Packing


class Step(NamedTuple):
    to: int
    sent: torch.Tensor  # the rows of this rank's keys that rank `to` can see
    source: int
    received: int  # rows
    blocks: list[Block]


@lru_cache(maxsize=8)
def ring_steps(cut: Zigzag, window: Window, rank: int, device: torch.device) -> list[Step]:
    """One step for each distance between ranks, starting with the rank's own keys.

    A step that no window reaches is empty. It keeps its place, because transfers pair up by order.
    """
    steps = []
    for distance in range(cut.ranks):
        to, source = (rank + distance) % cut.ranks, (rank - distance) % cut.ranks
        calls = _calls(cut, window, rank, source)
        sent, received = _seen_keys(_calls(cut, window, to, rank)), _seen_keys(calls)
        blocks = [
            _block(requests, mask, received, device) for (mask, _, _), requests in calls.items()
        ]
        steps.append(Step(to, sent.to(device), source, len(received), blocks))
    return steps


_Requests = list[tuple[range, range]]  # rows of queries and of keys, each in its own shard
_Calls = dict[tuple[Window, int, int], _Requests]  # by mask, query chunk and key chunk


def _calls(cut: Zigzag, window: Window, query_rank: int, key_rank: int) -> _Calls:
    calls: _Calls = defaultdict(list)
    for query_chunks, key_chunks in zip(cut.chunks[query_rank], cut.chunks[key_rank], strict=True):
        for (i, asking), (j, asked) in product(enumerate(query_chunks), enumerate(key_chunks)):
            for mask, queries, keys in _visible_parts(asking.tokens, asked.tokens, window):
                if queries and keys:
                    calls[mask, i, j].append((asking.rows(queries), asked.rows(keys)))
    return calls


def _visible_parts(
    queries: range, keys: range, window: Window
) -> Iterator[tuple[Window, range, range]]:
    """For two chunks of one document, which are the same or do not overlap."""
    left, right = window
    if queries == keys:
        yield window, queries, keys
    elif keys.start >= queries.stop:
        if right < 0:
            yield _RECTANGLE, queries, keys
    elif left < 0:
        yield _RECTANGLE, queries, keys
    else:
        queries = range(queries.start, min(queries.stop, keys.stop + left))
        first, edge = (max(keys.start, query - left) for query in (queries.start, queries.stop))
        yield _TRIANGLE, queries, range(first, edge)
        yield _RECTANGLE, queries, range(edge, keys.stop)


def _seen_keys(calls: _Calls) -> torch.Tensor:
    return indices(keys for requests in calls.values() for _, keys in requests).unique()


def _block(requests: _Requests, mask: Window, seen: torch.Tensor, device: torch.device) -> Block:
    queries, keys = zip(*requests, strict=True)
    cu_seqlens_q, cu_seqlens_k = (
        torch.tensor([0, *accumulate(map(len, spans))], dtype=torch.int32, device=device)
        for spans in (queries, keys)
    )
    return Block(
        indices(queries).to(device),
        torch.searchsorted(seen, indices(keys)).to(device),
        Packing(cu_seqlens_q, cu_seqlens_k, max(map(len, queries + keys)), mask),
    )
