"""The records that describe attention behind the front door."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import NamedTuple

import torch

from attn_backend.kv import (
    CACHE_FORMATS,
    CONTIGUOUS,
    DS_MLA,
    INDEXED,
    LATENT_SIZES,
    PAGED,
    CacheFormat,
    KeySource,
    formats_of,
)

FP8 = torch.float8_e4m3fn
FP8_FNUZ = torch.float8_e4m3fnuz  # gfx942's encoding
FP8S = (FP8, FP8_FNUZ)
FP8_CACHES = tuple(dtype for dtype, row in CACHE_FORMATS.items() if row.quantised)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_SIZE = 576
MAX_VALUE_SIZE = 512
MAX_KEYS = 2**24  # of one request
MAX_TOKENS = 2**28  # of one batch
UNBOUNDED = 2**29  # longer than any request, and safe to add to a position in 32 bits

_INT32_MAX = 2**31 - 1
_FLOAT32_TINY = torch.finfo(torch.float32).tiny
_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_count(name: str, value: object, least: int, most: int = _INT32_MAX) -> None:
    """Raise unless `value` is an integer from `least` to `most`."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")


def check_scale(scale: object, name: str = "softmax_scale") -> None:
    """Raise unless `scale` is positive and finite in float32.

    The values of a GPU tensor pass unread, since reading them would wait for the device.
    """
    if type(scale) is float:  # Ahead of the slower tests below, as it is the usual case.
        values = [scale]
    elif isinstance(scale, torch.Tensor):
        values = scale.flatten().tolist() if scale.is_cpu else []
    elif isinstance(scale, Real) and not isinstance(scale, bool):
        values = [float(scale)]
    else:
        raise TypeError(f"{name} must be a float or a tensor, not {type(scale).__name__}")
    for value in values:
        if not _FLOAT32_TINY <= value <= _FLOAT32_MAX:
            raise ValueError(f"{name} must be positive and finite in float32, not {value}")


def check_softcap(softcap: float) -> None:
    if not isinstance(softcap, Real):
        raise TypeError(f"softcap must be a float, not {type(softcap).__name__}")
    if not 0 <= softcap <= _FLOAT32_MAX:
        raise ValueError(f"softcap must be positive and finite, or 0, not {softcap}")


def check_compact_sizes(kv_format: str | None, head_size: int, value_size: int) -> None:
    """Other sizes would leave a row's scale off a 4-byte boundary."""
    if kv_format == DS_MLA and (head_size, value_size) != LATENT_SIZES:
        raise ValueError(f"{DS_MLA!r} holds heads of {LATENT_SIZES}, not {(head_size, value_size)}")
    if min(head_size, value_size) < 8 or head_size % 8 or value_size % 8:
        raise ValueError(
            f"kv_format {kv_format!r} takes heads that are multiples of 8, and these have "
            f"{head_size} and {value_size}; was the cache made by new_cache for this format?"
        )


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What stays the same for a layer from step to step. Equal problems can share a plan."""

    q_heads: int
    kv_heads: int
    head_size: int
    value_size: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype
    page_size: int | None = None
    """Tokens per page; None for padded and packed keys."""
    window: tuple[int, int] = (-1, -1)
    """Inclusive (left, right) reach around the diagonal; -1 is no bound. Causal is right = 0."""
    softcap: float = 0.0
    alibi: bool = False
    batch_invariant: bool = False
    aligned: bool = True
    """Whether every row of q, k, v and out starts on a 16-byte boundary. For k and v with a
    `kv_format`, whether they lie as `new_cache` lays them out."""
    latent: bool = False
    """Whether v is a view of k's leading columns, as in MLA's cache. One load then serves both."""
    share_prefixes: bool = False
    """Whether requests whose block tables start with the same pages may read them together."""
    kv_format: str | None = None
    """Names a compact cache, whose rows carry their own scales. `kv_dtype` is then uint8."""
    indexed: bool = False
    """Whether each query has its own list of the cache's slots, as in sparse attention."""

    def __post_init__(self) -> None:
        check_count("q_heads (the heads of q)", self.q_heads, 1)
        check_count("kv_heads (the heads of k)", self.kv_heads, 1)
        if self.q_heads % self.kv_heads:
            raise ValueError(
                f"q has {self.q_heads} heads, not a multiple of k's {self.kv_heads}; "
                "is the layout [tokens, heads, dim]?"
            )
        check_count("head_size (the last dimension of q)", self.head_size, 1, MAX_HEAD_SIZE)
        check_count("value_size (the last dimension of v)", self.value_size, 1, MAX_VALUE_SIZE)
        if self.page_size is not None:
            check_count("page_size (the second dimension of k)", self.page_size, 1)
        elif self.share_prefixes:
            raise ValueError("share_prefixes finds the sharing in a block table; use paged keys")
        if self.share_prefixes and self.batch_invariant:
            raise ValueError(
                "share_prefixes makes a row's bits depend on the rest of the batch, which "
                "batch_invariant forbids; choose one"
            )
        if self.indexed:
            self._check_indexed()
        self._check_dtypes()
        if not isinstance(self.window, tuple) or len(self.window) != 2:
            raise TypeError(f"window must be a tuple (left, right), not {self.window!r}")
        for reach in self.window:
            check_count("each side of window", reach, -1)
        check_softcap(self.softcap)

    def _check_indexed(self) -> None:
        if self.page_size is None:
            raise ValueError("indexed keys lie in a paged cache; give its page_size")
        positional = {"a causal mask or a window": self.window != (-1, -1), "ALiBi": self.alibi}
        for feature, asked in (positional | {"share_prefixes": self.share_prefixes}).items():
            if asked:
                raise ValueError(
                    f"indexed keys have no positions, so {feature} cannot apply; list just the "
                    "keys that each query sees"
                )

    def _check_dtypes(self) -> None:
        if self.q_dtype not in (*FLOATS, *FP8S):
            raise TypeError(f"q is {self.q_dtype}; use float16, bfloat16, float32 or {FP8}")
        allowed = (self.q_dtype,) if self.q_dtype in FP8S else (self.q_dtype, *FP8_CACHES)
        if self.kv_format is not None:
            self._check_compact_cache()
        elif self.kv_dtype not in allowed:
            choices = " or ".join(map(str, allowed))
            hint = "; for a compact cache, pass its kv_format" * (self.kv_dtype == torch.uint8)
            raise TypeError(f"k is {self.kv_dtype}; with this q it must be {choices}{hint}")
        if self.out_dtype not in (*FLOATS, *FP8S):
            raise TypeError(f"out is {self.out_dtype}; use float16, bfloat16, float32 or {FP8}")

    def _check_compact_cache(self) -> None:
        formats_of(self.kv_dtype, self.kv_format)
        name = f"kv_format {self.kv_format!r}"
        if self.kv_dtype != torch.uint8:
            raise TypeError(f"k is {self.kv_dtype}; {name} needs uint8, as new_cache gives")
        if self.q_dtype in FP8S:
            raise TypeError(f"q is {self.q_dtype}; with {name} use float16, bfloat16 or float32")
        if self.page_size is None:
            raise ValueError(f"{name} is for a paged cache; pass a block_table")
        if self.latent != (self.kv_format == DS_MLA):
            raise ValueError(
                f"{name} holds {'no ' * self.latent}latent rows, in which v is k; MLA takes a "
                f"16-bit or FP8 cache, or {DS_MLA!r} with one tensor for both"
            )
        check_compact_sizes(self.kv_format, self.head_size, self.value_size)

    @cached_property
    def key_source(self) -> KeySource:
        """Where a request's keys lie."""
        return INDEXED if self.indexed else CONTIGUOUS if self.page_size is None else PAGED

    @cached_property
    def key_format(self) -> CacheFormat:
        """How k is stored. v is quantised, or scaled, exactly if k is."""
        return formats_of(self.kv_dtype, self.kv_format)[0]

    @cached_property
    def value_format(self) -> CacheFormat:
        """How v is stored."""
        return formats_of(self.kv_dtype, self.kv_format)[1]

    @property
    def compact(self) -> bool:
        """Whether each row of k and v ends in its scale."""
        return self.key_format.scaled

    @property
    def token_bytes(self) -> int:
        """Of one KV head's key and value."""
        keys, values = self.key_format, self.value_format
        return keys.row_bytes(self.head_size) + values.row_bytes(self.value_size)

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.q_heads // self.kv_heads

    @property
    def reach(self) -> tuple[int, int]:
        """`window` for a kernel, with a large number for no bound."""
        left, right = (UNBOUNDED if side < 0 else min(side, UNBOUNDED) for side in self.window)
        return left, right


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Upper bounds on every batch of a plan. They size its buffers and choose its kernel."""

    requests: int
    tokens: int
    """Query rows of all requests together."""
    query_len: int | None = None
    """Query rows of one request. A small bound selects the kernel that only decodes."""
    key_len: int | None = None
    """Keys of one request."""
    splits: int = 0
    """The most KV splits of one row's keys; 0 lets the planner choose."""

    def __post_init__(self) -> None:
        check_count("limits.requests", self.requests, 1)
        check_count("limits.tokens", self.tokens, 1, MAX_TOKENS)
        check_count("limits.splits", self.splits, 0)
        if self.query_len is not None:
            check_count("limits.query_len", self.query_len, 1)
        if self.key_len is not None:
            check_count("limits.key_len (max_seqlen_k)", self.key_len, 1, MAX_KEYS)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Where each request's queries and keys lie. Tensors are int32, on the plan's device.

    A tensor may have more rows than the batch needs; the rest are not read.
    """

    requests: int
    cu_seqlens_q: torch.Tensor | None = None  # [requests + 1], packed and paged
    cu_seqlens_k: torch.Tensor | None = None  # [requests + 1], packed
    block_table: torch.Tensor | None = None  # [requests, pages], paged
    seqused_q: torch.Tensor | None = None  # [requests]
    seqused_k: torch.Tensor | None = None  # [requests]; paged keys require it
    leftpad_k: torch.Tensor | None = None  # [requests]
    padded_queries: int = 0  # S of a padded q
    padded_keys: int = 0  # T of a padded k
    indices: torch.Tensor | None = None  # [requests, keys], indexed; each run reads them anew


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """A layer's run-time factors. None of them enters a compile key or a plan."""

    softmax_scale: float
    request_scales: torch.Tensor | None = None  # float32 [>= requests], times softmax_scale
    sinks: torch.Tensor | None = None  # [q_heads]: float32, float16 or bfloat16
    alibi_slopes: torch.Tensor | None = None  # float32 [q_heads] or [requests, q_heads]
    q_descale: torch.Tensor | None = None  # float32: one value, [kv_heads] or [requests, kv_heads]
    k_descale: torch.Tensor | None = None
    v_descale: torch.Tensor | None = None
    out_descale: torch.Tensor | None = None  # float32, one value; an FP8 out holds the result / it

    def __post_init__(self) -> None:
        if isinstance(self.softmax_scale, torch.Tensor):
            raise TypeError("softmax_scale must be a float here; a tensor goes in request_scales")
        check_scale(self.softmax_scale)
        if self.request_scales is not None:
            check_scale(self.request_scales, "request_scales")

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """All but the values of its tensors: equal signatures pass or fail the same checks."""
        return tuple(
            (value.shape, value.stride(), value.dtype, value.device)
            if isinstance(value, torch.Tensor)
            else type(value)
            for value in vars(self).values()
        )


class Operands(NamedTuple):
    """One call's tensors, in the layout that the plan's batch describes."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None = None


class CacheWrite(NamedTuple):
    """New tokens, and the slots of a paged cache that they go to."""

    key: torch.Tensor  # [>= tokens, kv_heads, head_size]
    value: torch.Tensor  # [>= tokens, kv_heads, value_size]
    key_cache: torch.Tensor  # [pages, page_size, kv_heads, head_size]
    value_cache: torch.Tensor  # [pages, page_size, kv_heads, value_size]
    slots: torch.Tensor  # int64 [tokens]: page * page_size + offset; negative skips the token
    k_descale: torch.Tensor | None = None  # float32, one value or [kv_heads]; FP8 stores key / it
    v_descale: torch.Tensor | None = None
    kv_format: str | None = None  # of a compact cache, whose last dimension counts bytes

    @property
    def formats(self) -> tuple[CacheFormat, CacheFormat]:
        """Of the keys and of the values."""
        return formats_of(self.key_cache.dtype, self.kv_format)


@dataclass(frozen=True, kw_only=True)
class Card:
    """What selection and tuning know about a device. Tests describe cards that they lack."""

    vendor: str  # "nvidia", "amd" or "cpu"
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    gfx: str = ""  # AMD's name for the architecture, such as "gfx942"
    multiprocessors: int = 0
    shared_bytes: int = 0  # per block, with opt-in
