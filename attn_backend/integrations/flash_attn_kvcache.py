"""flash-attn's decoding function: rotate, append to a cache, and attend to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from attn_backend import replays
from attn_backend.autograd import KEYWORDS_SCHEMA
from attn_backend.call import dense, fill
from attn_backend.checks import as_tensor, check_one_device
from attn_backend.integrations.kvcache_arguments import (
    Options,
    PerRequest,
    Tensors,
    check_arguments,
    check_rotary_rows,
    no_room,
    room_of,
)
from attn_backend.jit.recording import current
from attn_backend.kept_plans import may_keep
from attn_backend.kernels.cuda.append import locate_appended
from attn_backend.kernels.debug import reads_values
from attn_backend.kernels.selection import cuda_target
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
from attn_backend.spec import CacheWrite, Operands

_checked: Memo[None] = Memo()
_kept_multiples: Memo[torch.Tensor] = Memo(64)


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
    if autocast_dtype(as_tensor("k_cache", k_cache)) is not None:
        with torch.no_grad():
            q, k, v = cast_for_cache(k_cache, q, k, v)
    tensors = Tensors(as_tensor("q", q), k_cache, v_cache, k, v, rotary_cos, rotary_sin)
    per_request = PerRequest(
        cache_seqlens, cache_batch_idx, block_table, cache_leftpad, alibi_slopes
    )
    options = Options(
        softmax_scale,
        causal,
        softcap,
        rotary_interleaved,
        num_splits,
        return_softmax_lse,
        window_size,
    )
    if not _is_plain_append(tensors, options):
        return _run(tensors, per_request, options)
    out = new_output(q, v_cache)
    replays.run(
        _run,
        tensors,
        per_request,
        options,
        out,
        tensors=(*tensors, *per_request, out),
        options=(*options[:-1], *window_size),
    )
    return cast(autocast_dtype(q), out)[0]


def _is_plain_append(tensors: Tensors, options: Options) -> bool:
    """Whether the call may be our launches alone. `_run` checks the rest."""
    q, k_cache, v_cache, k, v, cos, _ = tensors
    if k is None or cos is not None or options.return_lse is not False:
        return False
    if is_traced(q, k_cache, v_cache, k, v) or may_refuse():
        return False
    has_rank = q.dim() == as_tensor("v_cache", v_cache).dim() == 4
    return has_rank and type(options.window_size) in (tuple, list)


@torch.no_grad()
def _run(
    tensors: Tensors, per_request: PerRequest, options: Options, out: torch.Tensor | None = None
) -> Any:
    """An append may bring its `out`."""
    q, k_cache, v_cache, k = tensors[:4]
    lengths, cache_batch_idx, block_table = layout = per_request[:3]
    traced = is_traced(*tensors)
    if traced or (call := signature((*tensors, *layout))) not in _checked:
        check_arguments(tensors, *layout)
        if not traced:
            _checked.keep(call, None)

    batch, queries = q.shape[:2]
    added = 0 if k is None else k.shape[1]
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if not isinstance(lengths, torch.Tensor):
        whole = room_of(k_cache, table) if lengths is None else lengths
        lengths = q.new_full((batch,), whole, dtype=torch.int32)
    page_size, transformed = k_cache.shape[1], may_refuse()
    stores_now = not (traced or transformed) and batch and added and page_size
    if stores_now and (target := cuda_target(q.device)):
        slots, new_lengths = locate_appended(target, lengths, added, table, page_size)
    else:
        slots, new_lengths = None, lengths + added if added else lengths
    rows, paged = q, table is not None
    paging: dict[str, Any] = {}
    if paged:
        edges = _multiples(batch + 1, queries, torch.int32, q.device, traced)
        rows, paging = q.flatten(0, 1), {"cu_seqlens_q": edges, "block_table": table}
    keywords = read_keywords(
        rows,
        k_cache,
        v_cache,
        seqused_k=new_lengths,
        leftpad_k=per_request.leftpad,
        max_seqlen_q=queries,
        softmax_scale=read_scalar("softmax_scale", options.softmax_scale),
        causal=options.causal,
        window_size=options.window_size,
        softcap=read_scalar("softcap", options.softcap),
        alibi_slopes=per_request.alibi_slopes,
        num_splits=options.num_splits,
        **paging,
    )
    if transformed:
        refuse_transforms("flash_attn_with_kvcache", **tensors._asdict(), **keywords._asdict())

    interleaved = read_flag("rotary_interleaved", options.interleaved)
    if k is None:
        out, lse = dispatch(rows, k_cache, v_cache, keywords, return_lse=options.return_lse)
    elif traced:
        out, lse = _append_operator(*tensors, interleaved, lengths, *keywords)
    else:
        out = new_output(rows, v_cache) if out is None else _rows(out, keywords)
        lse = new_lse(rows) if options.return_lse else None
        _append_and_attend(tensors, interleaved, lengths, keywords, out, lse, slots)
    (out,) = cast(autocast_dtype(q), out.view(batch, queries, *out.shape[1:]) if paged else out)
    if not options.return_lse:
        return out
    assert lse is not None
    return out, lse.unflatten(1, (batch, queries)).transpose(0, 1).contiguous() if paged else lse


def _append_and_attend(
    tensors: Tensors,
    interleaved: bool,
    lengths: torch.Tensor,
    keywords: Keywords,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    slots: torch.Tensor | None = None,
) -> None:
    """One operator holds the write and every check of a value, so that no refusal follows it."""
    q, k_cache, v_cache, k, v, cos, sin = tensors
    assert k is not None and v is not None
    added, room = k.shape[1], room_of(k_cache, keywords.block_table)
    if reads_values(q.device) and ((lengths < 0) | (lengths > room - added)).any():
        raise no_room(room)
    if cos is not None and sin is not None:
        # Without a mask, all queries turn as the first new token does.
        masked = (keywords.window_left, keywords.window_right) != (-1, -1)
        turned = max(added, q.shape[1] if masked else 1)
        check_rotary_rows(cos, lengths, turned, room - added)
        q_positions = lengths[:, None] + torch.arange(q.shape[1], device=q.device) * masked
        q = _rotate(q, q_positions, cos, sin, interleaved)
        k = _rotate(
            k, lengths[:, None] + torch.arange(added, device=q.device), cos, sin, interleaved
        )
    elif overlap(q, k_cache) or overlap(q, v_cache):
        q = q.clone()
    if slots is None:
        slots = _slots(lengths, added, keywords.block_table, k_cache.shape[1])
    k, v = dense("k", k.flatten(0, 1)), dense("v", v.flatten(0, 1))
    write = CacheWrite(k, v, k_cache, v_cache, slots)
    fill(Operands(_rows(q, keywords), k_cache, v_cache, out, lse), keywords, write)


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
    if (kept := _kept_multiples.get(key)) is None:
        kept = _kept_multiples.keep(key, torch.arange(count, dtype=dtype, device=device) * step)
    if current.recording:
        current.recording.constants.append(kept)
    return kept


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
    count = len(Tensors._fields)
    interleaved, lengths, *rest = arguments[count:]
    tensors = Tensors(*arguments[:count])
    results = _new_results(*arguments)
    _append_and_attend(tensors, interleaved, lengths, Keywords(*rest), *results)
    return results


@_append_operator.register_fake
def _new_results(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    keywords = Keywords(*rest[-len(Keywords._fields) :])
    check_one_device(q=q, **keywords._asdict())
    rows = _rows(q, keywords)
    return new_output(rows, v_cache), new_lse(rows)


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
