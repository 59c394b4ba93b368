"""flash-attn's decoding function: rotate, append to a cache, and attend to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attn_backend.autograd import KEYWORDS_SCHEMA
from attn_backend.call import attend, dense
from attn_backend.checks import ANY, AtLeast, Shape, as_tensor, check_one_device, check_tensor
from attn_backend.kept_plans import may_keep
from attn_backend.kernels.debug import can_wait, reads_values
from attn_backend.keywords import (
    Keywords,
    new_lse,
    new_output,
    read_flag,
    read_keywords,
    read_scalar,
)
from attn_backend.memo import Memo, signature
from attn_backend.modes import (
    autocast_dtype,
    cast,
    cast_for_cache,
    is_traced,
    may_refuse,
    refuse_transforms,
)
from attn_backend.ops import dispatch
from attn_backend.overlap import overlap
from attn_backend.spec import FLOATS, CacheWrite, check_count


class _Tensors(NamedTuple):
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k: torch.Tensor | None
    v: torch.Tensor | None
    rotary_cos: torch.Tensor | None
    rotary_sin: torch.Tensor | None


_checked: Memo[None] = Memo()
_kept_multiples: Memo[torch.Tensor] = Memo(64)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the cache at `cache_seqlens`, then attend. It gives no gradients."""
    device = as_tensor("q", q).device
    if autocast_dtype(as_tensor("k_cache", k_cache)) is not None:
        q, k, v = cast_for_cache(k_cache, q, k, v)
    tensors = _Tensors(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin)
    traced = is_traced(*tensors)
    layout = (cache_seqlens, cache_batch_idx, block_table)
    if traced or (call := signature((*tensors, *layout))) not in _checked:
        _check(tensors, *layout)
        if not traced:
            _checked.keep(call, None)

    batch, queries = q.shape[:2]
    added = 0 if k is None else k.shape[1]
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    lengths = cache_seqlens
    if not isinstance(lengths, torch.Tensor):
        whole = _room(k_cache, table) if lengths is None else lengths
        lengths = q.new_full((batch,), whole, dtype=torch.int32)
    rows, paged = q, table is not None
    paging: dict[str, Any] = {}
    if paged:
        edges = _multiples(batch + 1, queries, torch.int32, device, traced)
        rows, paging = q.flatten(0, 1), {"cu_seqlens_q": edges, "block_table": table}
    keywords = read_keywords(
        rows,
        k_cache,
        v_cache,
        seqused_k=lengths + added if added else lengths,
        leftpad_k=cache_leftpad,
        max_seqlen_q=queries,
        softmax_scale=read_scalar("softmax_scale", softmax_scale),
        causal=causal,
        window_size=window_size,
        softcap=read_scalar("softcap", softcap),
        alibi_slopes=alibi_slopes,
        num_splits=num_splits,
        **paging,
    )
    if may_refuse():
        refuse_transforms("flash_attn_with_kvcache", **tensors._asdict(), **keywords._asdict())

    interleaved = read_flag("rotary_interleaved", rotary_interleaved)
    if k is None:
        out, lse = dispatch(rows, k_cache, v_cache, keywords, return_lse=return_softmax_lse)
    elif traced:
        out, lse = _append_operator(*tensors, interleaved, lengths, *keywords)
    else:
        out, lse = _append_and_attend(tensors, interleaved, lengths, keywords, return_softmax_lse)
    (out,) = cast(autocast_dtype(q), out.view(batch, queries, *out.shape[1:]) if paged else out)
    if not return_softmax_lse:
        return out
    assert lse is not None
    return out, lse.unflatten(1, (batch, queries)).transpose(0, 1).contiguous() if paged else lse


def _append_and_attend(
    tensors: _Tensors, interleaved: bool, lengths: torch.Tensor, keywords: Keywords, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """One operator holds the write and every check of a value, so that no refusal follows it."""
    q, k_cache, v_cache, k, v, cos, sin = tensors
    assert k is not None and v is not None
    added, room = k.shape[1], _room(k_cache, keywords.block_table)
    if reads_values(q.device) and ((lengths < 0) | (lengths > room - added)).any():
        raise _no_room(room)
    if cos is not None and sin is not None:
        # Without a mask, all queries turn as the first new token does.
        masked = (keywords.window_left, keywords.window_right) != (-1, -1)
        turned = max(added, q.shape[1] if masked else 1)
        _check_rotary_rows(cos, lengths, turned, room - added)
        q_positions = lengths[:, None] + torch.arange(q.shape[1], device=q.device) * masked
        q = _rotate(q, q_positions, cos, sin, interleaved)
        k = _rotate(
            k, lengths[:, None] + torch.arange(added, device=q.device), cos, sin, interleaved
        )
    elif overlap(q, k_cache) or overlap(q, v_cache):
        q = q.clone()
    slots = _slots(lengths, added, keywords.block_table, k_cache.shape[1])
    k, v = dense("k", k.flatten(0, 1)), dense("v", v.flatten(0, 1))
    write = CacheWrite(k, v, k_cache, v_cache, slots)
    return attend(_rows(q, keywords), k_cache, v_cache, keywords, return_lse=with_lse, write=write)


def _slots(
    lengths: torch.Tensor, added: int, table: torch.Tensor | None, page_size: int
) -> torch.Tensor:
    """Of the new tokens, in as few launches as can be. With no table, a request has one page."""
    if table is None:
        ends = lengths + _multiples(lengths.shape[0], page_size, torch.int64, lengths.device)
        if added == 1:
            return ends
        return (ends[:, None] + _multiples(added, 1, torch.int64, lengths.device)).view(-1)
    positions = lengths[:, None] + _multiples(added, 1, torch.int64, lengths.device)
    pages = table.gather(1, positions // page_size)
    return (positions % page_size).add_(pages, alpha=page_size).view(-1)


def _multiples(
    count: int, step: int, dtype: torch.dtype, device: torch.device, traced: bool = False
) -> torch.Tensor:
    """0, `step`, 2 * `step` and so on."""
    if traced or not may_keep(device):
        return torch.arange(count, dtype=dtype, device=device) * step
    key = (count, step, dtype, device)
    if (kept := _kept_multiples.get(key)) is not None:
        return kept
    return _kept_multiples.keep(key, torch.arange(count, dtype=dtype, device=device) * step)


def _rows(q: torch.Tensor, keywords: Keywords) -> torch.Tensor:
    return q if keywords.block_table is None else q.flatten(0, 1)


@torch.library.custom_op(
    "attn_backend::append_and_attend",
    mutates_args=("k_cache", "v_cache"),
    schema=(
        "(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? cos, "
        f"Tensor? sin, bool interleaved, Tensor lengths, {KEYWORDS_SCHEMA}) "
        "-> (Tensor, Tensor)"
    ),
)
def _append_operator(*arguments: Any) -> tuple[torch.Tensor, Any]:
    count = len(_Tensors._fields)
    interleaved, lengths, *rest = arguments[count:]
    tensors = _Tensors(*arguments[:count])
    return _append_and_attend(tensors, interleaved, lengths, Keywords(*rest), with_lse=True)


@_append_operator.register_fake
def _new_results(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    keywords = Keywords(*rest[-len(Keywords._fields) :])
    check_one_device(q=q, **keywords._asdict())
    rows = _rows(q, keywords)
    return new_output(rows, v_cache), new_lse(rows)


def _check(
    tensors: _Tensors,
    lengths: int | torch.Tensor | None,
    cache_batch_idx: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> None:
    q, k_cache, v_cache, k, v, cos, sin = tensors
    check_tensor("q", q, FLOATS, q.device, (ANY,) * 4, any_strides=True)
    check_tensor("k_cache", k_cache, (q.dtype,), q.device, (ANY,) * 4)
    check_tensor("v_cache", v_cache, (q.dtype,), q.device, (*k_cache.shape[:3], ANY))
    added = _count_new_tokens(q, k_cache, v_cache, k, v)
    _check_rotary(q, k, cos, sin)
    _check_pages(q, k_cache, cache_batch_idx, block_table)
    _check_lengths(lengths, q, _room(k_cache, block_table), added)


def _room(k_cache: torch.Tensor, table: torch.Tensor | None) -> int:
    """A request's slots."""
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


def _count_new_tokens(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
) -> int | None:
    """For each request; None without k and v."""
    if (k is None) != (v is None):
        raise ValueError("k goes with v; give both or neither")
    if k is None:
        return None
    k_shape: Shape = (len(q), ANY, *k_cache.shape[2:])
    rows = check_tensor("k", k, (q.dtype,), q.device, k_shape, any_strides=True).shape[:2]
    check_tensor("v", v, (q.dtype,), q.device, (*rows, *v_cache.shape[2:]), any_strides=True)
    return rows[1]


def _check_pages(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    cache_batch_idx: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> None:
    int32, batch = (torch.int32,), len(q)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx has no meaning with block_table; leave it out")
        check_tensor("block_table", block_table, int32, q.device, (batch, ANY))
    elif cache_batch_idx is not None:
        check_tensor("cache_batch_idx", cache_batch_idx, int32, q.device, (batch,))
    elif len(k_cache) != batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows for {batch} requests; give cache_batch_idx"
        )


def _check_lengths(
    lengths: int | torch.Tensor | None, q: torch.Tensor, room: int, added: int | None
) -> None:
    if isinstance(lengths, torch.Tensor):
        check_tensor(
            "cache_seqlens", lengths, (torch.int32,), q.device, (len(q),), any_strides=True
        )
        return
    if lengths is None:
        lengths = room
    check_count("cache_seqlens", lengths, 0)
    if added is None:
        check_count("cache_seqlens", lengths, 0, room)
    elif lengths + added > room:
        raise _no_room(room)


def _no_room(room: int) -> ValueError:
    return ValueError(f"cache_seqlens must leave room for k in a request's {room} slots")


def _check_rotary(
    q: torch.Tensor, k: torch.Tensor | None, cos: torch.Tensor | None, sin: torch.Tensor | None
) -> None:
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos goes with rotary_sin; give both or neither")
    if cos is None:
        return
    if k is None:
        raise ValueError("rotary_cos applies to new tokens, so it needs k and v")
    check_tensor("rotary_cos", cos, FLOATS, q.device, (ANY, AtLeast(1)), any_strides=True)
    check_tensor("rotary_sin", sin, FLOATS, q.device, tuple(cos.shape), any_strides=True)
    if (columns := 2 * cos.shape[1]) > (head_size := min(q.shape[-1], k.shape[-1])):
        raise ValueError(f"rotary_cos turns {columns} columns, but a head has {head_size}")


def _check_rotary_rows(cos: torch.Tensor, lengths: torch.Tensor, turned: int, most: int) -> None:
    """`turned` positions follow each length, which is at most `most`.

    Only a table that could be too short makes a GPU wait; reading past it would end the process.
    """
    if most + turned <= len(cos) or not len(lengths) or not can_wait(lengths.device):
        return
    if (needed := int(lengths.max()) + turned) > len(cos):
        raise ValueError(
            f"rotary_cos has {len(cos)} rows, but the new tokens need {needed}; "
            "give rotary_cos and rotary_sin a row for every position of the cache"
        )


def _rotate(
    x: torch.Tensor,
    positions: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """The rotary embedding of x [batch, seq, heads, dim], on the columns that the tables cover."""
    pairs = cos.shape[1]
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned
