"""FlashAttention-2's functions on this package's kernels: change the import, and no more.

Names, order and defaults are flash-attn's. docs/api.md lists where behaviour differs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from attn_backend.autograd import check_differentiable
from attn_backend.call import dense
from attn_backend.checks import AtLeast, as_tensor, check_tensor
from attn_backend.integrations.flash_attn_kvcache import flash_attn_with_kvcache
from attn_backend.keywords import read_keywords, read_scalar
from attn_backend.modes import is_traced
from attn_backend.ops import evaluate

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, seq, heads, dim]. Either value of `deterministic` is deterministic."""
    return _attend(
        q,
        k,
        v,
        dropout_p,
        return_attn_probs,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over packed [tokens, heads, dim], or over paged k and v with `block_table`."""
    keys = {"cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        device, int32 = as_tensor("q", q).device, (torch.int32,)
        check_tensor("cu_seqlens_k", cu_seqlens_k, int32, device, (AtLeast(1),), any_strides=True)
        keys = {"block_table": block_table, "seqused_k": cu_seqlens_k.diff()}
    return _attend(
        q,
        k,
        v,
        dropout_p,
        return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=_bound("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=_bound("max_seqlen_k", max_seqlen_k),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        **keys,
    )


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of [batch, seq, 3, heads, dim]."""
    q, k, v = _unstack("qkv", qkv, "batch, seq", 3)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v as [batch, seq, 2, heads, dim]."""
    k, v = _unstack("kv", kv, "batch, seq", 2)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of [tokens, 3, heads, dim]."""
    q, k, v = _unstack("qkv", qkv, "tokens", 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v as [tokens, 2, heads, dim]."""
    k, v = _unstack("kv", kv, "tokens", 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def _unstack(name: str, stack: torch.Tensor, rows: str, parts: int) -> tuple[torch.Tensor, ...]:
    if as_tensor(name, stack).dim() != len(rows.split(",")) + 3 or stack.shape[-3] != parts:
        raise ValueError(
            f"{name} has shape {list(stack.shape)}; it must be [{rows}, {parts}, heads, dim]"
        )
    return stack.unbind(-3)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    return_attn_probs: bool,
    **options: Any,
) -> Any:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but there is no dropout; pass 0.0")
    k, v = dense("k", k), dense("v", v)
    for name in ("softmax_scale", "softcap"):
        options[name] = read_scalar(name, options[name])
    keywords = read_keywords(q, k, v, **options)
    if keywords.block_table is None:  # flash-attn runs a paged call forward, whatever q requires.
        check_differentiable(q, k, v, keywords)
    out, lse = evaluate(q, k, v, keywords, return_lse=return_attn_probs)
    # flash-attn fills the third result only under dropout.
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def _bound(name: str, bound: int | torch.Tensor) -> int | None:
    """Callers often pass `lengths.max()`. A tracer cannot read it, and attention can do without."""
    if not isinstance(bound, torch.Tensor):
        return bound
    if bound.numel() != 1:
        raise TypeError(f"{name} must be one number, such as lengths.max(), not {bound.numel()}")
    return None if is_traced(bound) or bound.is_meta else int(bound)
