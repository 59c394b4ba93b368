"""What a key source and a cache format give the kernels, which take them as constants.

Triton's disk cache follows only the functions that a kernel names. A policy's `cache_key` adds the
policy's own, so that an edit to one of them compiles again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attn_backend.spec import Batch, Problem


@dataclass(frozen=True, kw_only=True, repr=False)
class KeyFinder:
    """A key source."""

    find: Any
    """On the card: `(arguments, request, position, live)` to the outer and token indices of k and
    v, and which positions have a key. Those that are not live must read no memory."""
    signature: Any
    """The types of `arguments`."""
    arguments: Callable[[Batch, Problem, int], Any]
    """Also given how many tokens k has room for."""
    key_room: Callable[[Batch, Problem], int]
    """The most keys that a request can have, unless `cu_seqlens_k` says."""
    lookups: int
    """How many loads, one after another, `find` makes. Each takes stages of the pipeline."""
    has_gaps: bool = False
    """Whether a live position can lack a key."""

    @property
    def cache_key(self) -> str:
        return self.find.cache_key

    def __repr__(self) -> str:
        return self.find.__module__


@dataclass(frozen=True, kw_only=True)
class Format:
    """A cache format. Its functions get the policy itself last, so a subclass can add options."""

    element: str
    """Triton's name for the type that the tensor is addressed as."""
    load: Any
    """On the card: `(rows, live, first, count, size, self)` to `count` columns of any float type,
    before the descale. `rows` are addresses. Dead rows, and columns from `size` on, give 0."""
    store: Any
    """On the card: `(rows, live, values, descale, size, self)`. `descale` is [rows]."""
    rotated: bool = False
    """Whether `load` leaves the rows rotated, so that q must be, and the output rotated back."""

    @property
    def cache_key(self) -> str:
        return f"{self}-{self.load.cache_key}-{self.store.cache_key}"
