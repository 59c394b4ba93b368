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


class Notes(NamedTuple):
    """What the keys' kernel needs of each row, as [query heads, slots, a tile's rows].

    Tiles here are whole and aligned, so that the inner loop reads them in vectors and unmasked.
    """

    lse: Any = "*fp32:16"  # in units of log 2
    delta: Any = "*fp32:16"
    slots: Any = "i64"
