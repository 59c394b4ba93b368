"""Cut a step's cached context into chunks of whole pages, to bound the memory that it takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Chunk(NamedTuple):
    """Packed attention over some pages. Every request is listed; most have no rows and no keys."""

    rows: slice
    """Of the queries that see these pages."""
    cu_seqlens_q: np.ndarray  # [requests + 1], from `rows.start`
    cu_seqlens_k: np.ndarray  # [requests + 1]
    seqused_k: np.ndarray  # [requests]
    owners: np.ndarray  # [pages]: each page's row of the block table
    columns: np.ndarray  # [pages]: and its column
    filled: np.ndarray  # [pages]: how many of its tokens are context


def cut_context(
    first_rows: np.ndarray, contexts: np.ndarray, page_tokens: int, most_pages: int
) -> Iterator[Chunk]:
    """Request `i` has `contexts[i]` cached tokens, and queries up to `first_rows[i + 1]`."""
    pages = -(-contexts // page_tokens)
    first_pages = np.concatenate([[0], pages.cumsum()])
    for start in range(0, first_pages[-1], most_pages):
        edges = first_pages.clip(start, start + most_pages)
        owners = np.repeat(np.arange(len(contexts)), np.diff(edges))
        columns = np.arange(start, edges[-1]) - first_pages[owners]
        filled = np.minimum(contexts[owners] - columns * page_tokens, page_tokens)
        top, bottom = int(first_rows[owners[0]]), int(first_rows[owners[-1] + 1])
        yield Chunk(
            rows=slice(top, bottom),
            cu_seqlens_q=first_rows.clip(top, bottom) - top,
            cu_seqlens_k=(edges - start) * page_tokens,
            seqused_k=np.bincount(owners, filled, len(contexts)).astype(contexts.dtype),
            owners=owners,
            columns=columns,
            filled=filled,
        )
