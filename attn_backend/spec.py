"""The records that describe attention behind the front door."""

from __future__ import annotations

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn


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
    """Whether every row of q, k, v and out starts on a 16-byte boundary."""

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.q_heads // self.kv_heads


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Upper bounds on every batch of a plan. They size its buffers and choose its kernel."""

    requests: int
    tokens: int
    """Query rows of all requests together."""
    query_len: int | None = None
    """Query rows of one request. A small bound selects the lean decode kernel."""
    splits: int = 0
    """Pieces that one row's keys may be cut into; 0 lets the planner choose."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Where each request's queries and keys lie. Tensors are int32, on the plan's device."""

    requests: int
    cu_seqlens_q: torch.Tensor | None = None  # [requests + 1], packed and paged
    cu_seqlens_k: torch.Tensor | None = None  # [requests + 1], packed
    block_table: torch.Tensor | None = None  # [requests, pages], paged
    seqused_q: torch.Tensor | None = None  # [requests]
    seqused_k: torch.Tensor | None = None  # [requests]; paged keys require it
    leftpad_k: torch.Tensor | None = None  # [requests]
    padded_queries: int = 0  # S of a padded q
    padded_keys: int = 0  # T of a padded k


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


@dataclass(frozen=True)
class Operands:
    """One call's tensors, in the layout that the plan's batch describes."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None = None


@dataclass(frozen=True)
class CacheWrite:
    """New tokens, and the slots of a paged cache that they go to."""

    key: torch.Tensor  # [>= tokens, kv_heads, head_size]
    value: torch.Tensor  # [>= tokens, kv_heads, value_size]
    key_cache: torch.Tensor  # [pages, page_size, kv_heads, head_size]
    value_cache: torch.Tensor  # [pages, page_size, kv_heads, value_size]
    slots: torch.Tensor  # int64 [tokens]: page * page_size + offset; negative skips the token
    k_descale: torch.Tensor | None = None  # float32, one value or [kv_heads]; FP8 stores key / it
    v_descale: torch.Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Card:
    """What selection and tuning know about a device. Tests describe cards that they lack."""

    vendor: str  # "nvidia", "amd" or "cpu"
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    shared_bytes: int = 0  # per block, with opt-in
