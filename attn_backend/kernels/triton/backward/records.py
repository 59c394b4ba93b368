"""The backward kernels' own parameters, in the manner of the `triton` family's."""

from __future__ import annotations

from typing import Any, NamedTuple

from attn_backend.kernels.triton.records import Tokens


class Tensors(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    out: Tokens
    d_out: Tokens
    d_q: Tokens
    d_k: Tokens
    d_v: Tokens
    lse: Tokens = Tokens("*fp32")
    d_lse: Tokens = Tokens("*fp32")
    delta: Tokens = Tokens("*fp32")


class RowStatistics(NamedTuple):
    """What the keys' kernel needs of each row, as [query heads, row tiles, a tile's rows].

    A weight is `2^((score - reference) * unit * log2(e) - offset)`. Tiles here are whole and
    aligned, so that the inner loop reads them in vectors.
    """

    reference: Any = "*fp32:16"  # 0, or a renormalised row's largest score
    offset: Any = "*fp32:16"
    delta: Any = "*fp32:16"
    renormalised: Any = "*i32"  # [query heads, row tiles]: whether any reference is in use
    row_tiles: Any = "i64"
