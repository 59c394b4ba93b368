"""One test problem as a record. Its repr is enough to run it again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

Layout = Literal["padded", "packed", "paged"]
Strides = Literal["dense", "side_by_side", "head_major"]
Logits = Literal["normal", "sharp", "large", "huge", "early_peak", "late_peak", "rising", "falling"]
Descales = Literal["scalar", "single", "head", "request", "expanded"]


@dataclass(frozen=True, kw_only=True)
class Case:
    lengths: tuple[tuple[int, int], ...]
    """Each request's (queries, keys). With indexed keys, each has one query."""
    layout: Layout | Literal["indexed"] = "paged"
    page_size: int = 16
    strides: Strides = "dense"
    ragged: bool = False
    """Whether requests carry unused query rows, and unused keys on both sides. Indexed ones
    then have gaps in their lists."""
    bounded: bool = True
    """Whether the call states its longest request. If not, q also gets rows that nobody uses, so
    that its shape does not give the bound away and the prefill kernel runs."""

    q_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None  # q's
    kv_format: str | None = None
    """Names a compact cache, in place of `kv_dtype`. Dense strides are then `new_cache`'s."""
    out_dtype: torch.dtype | None = None  # the default for q's
    kv_heads: int = 2
    group_size: int = 4
    head_size: int = 64
    value_size: int | None = None  # the head size
    latent: bool = False
    """Whether v is a view of k's leading columns."""

    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    sinks: torch.dtype | None = None
    softcap: float = 0.0
    alibi: Literal["head", "request"] | None = None
    scale: float | Literal["request"] | None = None
    descales: Descales | None = None

    num_splits: int = 0
    batch_invariant: bool = False
    shared: tuple[tuple[int, int, int], ...] = ()
    """Each (request, other, pages) in turn gives a request the other's first pages, as far as both
    have whole ones. The call then asks to share prefixes."""
    lse: bool = True

    logits: Logits = "normal"
    """At the default scale their deviation is 1 if normal, 6 if sharp and 100 if large. If huge it
    is 1e8, or as much as FP8 operands hold. The others add a peak or a ramp along the keys."""
    poison: float = torch.nan
    """What fills the output, and every input row that must not affect it."""
    seed: int = 0
