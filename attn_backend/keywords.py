"""One call's keywords, read from the forms that callers give them, and its results' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attn_backend.checks import (
    as_tensor,
    lse_shape,
)
from attn_backend.kv import head_sizes
from attn_backend.spec import (
    MAX_HEAD_SIZE,
    check_count,
    check_scale,
)


class Keywords(NamedTuple):
    """The keywords of `attention`, each of one type, as an operator's schema needs them."""

    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    block_table: torch.Tensor | None = None
    seqused_q: torch.Tensor | None = None
    seqused_k: torch.Tensor | None = None
    leftpad_k: torch.Tensor | None = None
    request_scales: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    q_descale: torch.Tensor | None = None
    k_descale: torch.Tensor | None = None
    v_descale: torch.Tensor | None = None
    indices: torch.Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    softmax_scale: float = 1.0
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    num_splits: int = 0
    batch_invariant: bool = False
    kernel: str | None = None
    share_prefixes: bool = False
    kv_format: str | None = None
    deterministic: bool = True

    def split(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The tensors, and the rest."""
        return self[: len(TENSOR_KEYWORDS)], self[len(TENSOR_KEYWORDS) :]


TENSOR_KEYWORDS = Keywords._fields[: Keywords._fields.index("max_seqlen_q")]


def read_keywords(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | torch.Tensor | None,
    causal: bool,
    window_size: Sequence[int] | torch.Tensor,
    softcap: float = 0.0,
    num_splits: int = 0,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
    deterministic: bool = True,
    kernel: str | None = None,
    kv_format: str | None = None,
) -> Keywords:
    """Give the keywords that have several forms their one type."""
    packed, paged, indexed = cu_seqlens_q is not None, block_table is not None, indices is not None
    _check_ranks(q, k, v, packed=packed or indexed, paged=paged or indexed)
    scale, request_scales = _split_scale(softmax_scale, q)
    left, right = _window(window_size)
    # By name they would take a fifth of a small call's time.
    return Keywords(
        cu_seqlens_q, cu_seqlens_k, block_table, seqused_q, seqused_k, leftpad_k,
        request_scales, sinks, alibi_slopes, q_descale, k_descale, v_descale, indices,
        max_seqlen_q, max_seqlen_k, scale, left, 0 if read_flag("causal", causal) else right,
        softcap, num_splits, read_flag("batch_invariant", batch_invariant), kernel,
        read_flag("share_prefixes", share_prefixes), kv_format,
        read_flag("deterministic", deterministic),
    )  # fmt: skip


def _check_ranks(q: object, k: object, v: object, *, packed: bool, paged: bool) -> None:
    if paged and not packed:
        raise ValueError("block_table needs cu_seqlens_q, and q as [tokens, heads, dim]")
    layout = "paged" if paged else "packed" if packed else "padded"
    key_rank = 3 if layout == "packed" else 4
    for name, value, rank in (("q", q, 3 if packed else 4), ("k", k, key_rank), ("v", v, key_rank)):
        if (actual := as_tensor(name, value).dim()) != rank:
            raise ValueError(
                f"{name} has {actual} dimensions, but the {layout} layout needs {rank}; "
                "cu_seqlens_q selects the packed layout, and block_table or indices a paged cache"
            )


def _window(window_size: Sequence[int] | torch.Tensor) -> tuple[int, int]:
    if type(window_size) is tuple and len(window_size) == 2:  # Ahead of the slower tests below.
        left, right = window_size
        if type(left) is int and type(right) is int and -1 <= left < 2**31 and -1 <= right < 2**31:
            return left, right
    pair = read_values("window_size", window_size)
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = (read_values("window_size", reach) for reach in pair)
    if torch.compiler.is_compiling() and isinstance(window_size, torch.Tensor):
        return left, right  # Their values are known only to the operator, which checks them.
    for reach in (left, right):
        check_count("each side of window_size", reach, -1)
    return int(left), int(right)


def read_values(name: str, value: Any) -> Any:
    """A tensor as Python's numbers, which waits for its device. Any other value as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise ValueError(f"{name} is on meta, but its values are needed; keep it on a real device")
    return value.tolist()


def read_flag(name: str, value: object) -> bool:
    """A string, a window or a mask in a flag's place would otherwise count as true."""
    if type(value) is bool:
        return value
    if isinstance(value, Sequence) or (isinstance(value, torch.Tensor) and value.numel() != 1):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return bool(value)


def read_scalar(name: str, value: Any) -> Any:
    """flash-attn takes a tensor of no dimensions for a number."""
    is_scalar = isinstance(value, torch.Tensor) and not value.dim()
    return read_values(name, value) if is_scalar else value


def _split_scale(
    scale: float | torch.Tensor | None, q: torch.Tensor
) -> tuple[float, torch.Tensor | None]:
    """The scale as a float times an optional tensor."""
    if scale is None:
        if not q.shape[-1]:
            check_count("head_size (the last dimension of q)", 0, 1, MAX_HEAD_SIZE)
        return q.shape[-1] ** -0.5, None
    if isinstance(scale, torch.Tensor):
        return 1.0, scale
    check_scale(scale)
    return float(scale), None


def new_output(q: torch.Tensor, v: torch.Tensor, kv_format: str | None = None) -> torch.Tensor:
    if kv_format is None and v.shape[-1] == q.shape[-1] and q.itemsize > 1:  # It is much quicker.
        return torch.empty_like(q, memory_format=torch.contiguous_format)
    dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    _, value_size = head_sizes(v, v, kv_format)
    return q.new_empty((*q.shape[:-1], max(value_size, 0)), dtype=dtype)


def new_lse(q: torch.Tensor) -> torch.Tensor:
    return q.new_empty(lse_shape(q), dtype=torch.float32)
