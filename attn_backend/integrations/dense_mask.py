"""Attention under any boolean mask, forwards and backwards, through the packed layout.

Queries whose keys follow from those of the query before, always by the same step, form a run. A run
is a request, over a copy of the keys that it sees, and runs with the same step share a call.
Gaps, chunks and blocks give a few runs; a mask with no such order gives one for each query.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from attn_backend.autograd import attention_backward
from attn_backend.kernels.gradients import sink_gradient
from attn_backend.keywords import Keywords, new_lse, new_output
from attn_backend.ops import attention

Tensor = torch.Tensor
Index = tuple[Tensor, Tensor]  # batch rows and tokens

# The steps. A positive one gains a last key and loses the first, and is the window's size.
_SAME, _GAINS_LAST, _LOSES_FIRST, _UNRELATED = 0, -1, -2, -3
_CHUNK_ELEMENTS = 1 << 24
_MIN_CALL_KEYS = 1 << 16  # A call may copy this many keys, or twice the batch's.
_HIDDEN = -9984.0  # -10,000, which some models hide a key with, as bfloat16 rounds it.


class _Call(NamedTuple):
    queries: Index
    keys: Index
    window: tuple[int, int]
    cu_seqlens: Tensor  # [2, runs + 1]: of the queries, and of the keys
    max_seqlens: list[int]

    def lengths(self, device: torch.device) -> dict[str, Any]:
        return {
            "cu_seqlens_q": self.cu_seqlens[0].to(device, copy=True),
            "cu_seqlens_k": self.cu_seqlens[1].to(device, copy=True),
            "max_seqlen_q": self.max_seqlens[0],
            "max_seqlen_k": self.max_seqlens[1],
        }


# The calls for masks that nobody else holds, and so nobody can change.
_known = WeakIdKeyDictionary()


@dataclass(frozen=True, eq=False)
class Dense:
    mask: Tensor
    """[batch, queries or 1, keys], boolean or additive. Reading it waits for the device."""

    @staticmethod
    def of(visible: Tensor) -> Dense:
        """Reads a boolean mask once for all the layers that will attend under it."""
        if torch.compiler.is_compiling():
            return Dense(visible)
        own = visible.clone()
        _known[own] = _plan(own)
        return Dense(own)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        softmax_scale: float | None = None,
        sinks: Tensor | None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        """Tensors are in the padded layout. A query that sees no key gives 0."""
        scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
        return _forward(q, k, v, self.mask, sinks, scale, softcap)[0]


def visibility(mask: Tensor) -> Tensor:
    """True where a boolean or an additive mask lets a query see a key."""
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    if not mask.is_floating_point() or not (visible | (mask <= _HIDDEN)).all():
        raise ValueError(
            "attn_backend does not take an attention_mask that adds a bias to the logits; "
            'make it boolean, or 0 and -inf, or use attn_implementation="eager"'
        )
    return visible


def _calls(mask: Tensor, q: Tensor) -> list[_Call]:
    known = _known.get(mask)
    calls = _plan(visibility(mask).expand(-1, q.shape[1], -1)) if known is None else known
    return [
        call._replace(queries=_to(call.queries, q.device), keys=_to(call.keys, q.device))
        for call in calls
    ]


def _to(index: Index, device: torch.device) -> Index:
    return index[0].to(device), index[1].to(device)


def _plan(visible: Tensor) -> list[_Call]:
    batch, _, keys = visible.shape
    count, last, step = (x.flatten() for x in _steps(visible))
    # A query that follows from no other may still open a run with those after it.
    following = pad(step[1:], (0, 1), value=_UNRELATED)
    label = step.where(step != _UNRELATED, following)
    opens = (step == _UNRELATED) | (label != label.roll(1))

    (rows,) = count.nonzero(as_tuple=True)
    run_of_row = opens[rows].cumsum(0) - 1
    first, length = rows[opens[rows]], run_of_row.bincount()
    label = label[first].where(length > 1, _SAME)
    size = count[first] + (length - 1) * ((label > 0) | (label == _GAINS_LAST))

    calls = []
    for kind in label.unique().tolist():
        piece = (size * (label == kind)).cumsum(0) // max(2 * batch * keys, _MIN_CALL_KEYS)
        for number in piece[label == kind].unique().tolist():
            runs = (label == kind) & (piece == number)
            own = rows[runs[run_of_row]]
            lengths = torch.stack([length[runs], size[runs]])
            calls.append(_call(visible, kind, own, last[own], lengths))
    return calls


def _steps(visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each query, on the CPU: how many keys it sees, the last of them, and its step."""
    batch, queries, keys = visible.shape
    rows, parts = max(_CHUNK_ELEMENTS // (batch * keys), 1), []
    for start in range(0, queries, rows):
        now = visible[:, start : start + rows]
        before = torch.cat([visible[:, start - 1, None], now[:, :-1]], dim=1)
        ones = now.to(torch.uint8)
        ends = ones.argmax(2), keys - 1 - ones.flip(2).argmax(2)
        parts.append(torch.stack([now.sum(2), (now & before).sum(2), *ends]))
    count, kept, first, last = torch.cat(parts, dim=2).cpu()

    gained, lost = count - kept, count.roll(1, 1) - kept
    gains_last = (gained == 1) & (last > last.roll(1, 1))
    loses_first = (lost == 1) & (first > first.roll(1, 1))
    step = count.where(gains_last & loses_first, _UNRELATED)
    step[(gained == 0) & (lost == 0)] = _SAME
    step[gains_last & (lost == 0)] = _GAINS_LAST
    step[(gained == 0) & loses_first] = _LOSES_FIRST
    step[(count == 0) | (count.roll(1, 1) == 0)] = _UNRELATED
    step[:, 0] = _UNRELATED
    return count, last, step


def _call(visible: Tensor, step: int, rows: Tensor, last: Tensor, lengths: Tensor) -> _Call:
    """`rows` are the runs' queries, and `lengths` [2, runs] counts each run's queries and keys."""
    device = visible.device
    first = (lengths[0].cumsum(0) - lengths[0]).to(device)
    rows = rows.to(device)
    request, token = rows // visible.shape[1], rows % visible.shape[1]
    # A run sees its first query's keys, and the last key of each other query.
    seen = visible[request[first], token[first]]
    seen[torch.repeat_interleave(lengths[0]).to(device), last.to(device)] = True
    run, key = seen.nonzero(as_tuple=True)
    index = request, token, request[first][run], key
    if step == _LOSES_FIRST:  # Read backwards, each query gains a last key.
        index, lengths = tuple(x.flip(0) for x in index), lengths.flip(1)  # type: ignore[assignment]
    window = (-1, -1) if step == _SAME else (max(step, 0) - 1, 0)
    cu_seqlens = pad(lengths.cumsum(1), (1, 0)).to(device, torch.int32)
    return _Call(index[:2], index[2:], window, cu_seqlens, lengths.amax(1).tolist())


# As operators, these read the mask at run time, and keep no copy of the keys for the backward pass.
_OPERATOR: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}


@torch.library.custom_op("attn_backend::masked_attention", **_OPERATOR)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    out, lse = new_output(q, v).zero_(), new_lse(q).fill_(-torch.inf)
    for call in _calls(mask, q):
        out[call.queries], part_lse = attention(
            q[call.queries],
            k[call.keys],
            v[call.keys],
            **call.lengths(q.device),
            window_size=call.window,
            softmax_scale=scale,
            sinks=sinks,
            softcap=softcap,
            return_lse=True,
        )
        lse.mT[call.queries] = part_lse.mT
    return out, lse


@torch.library.custom_op("attn_backend::masked_attention_backward", **_OPERATOR)
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, and `Gradients.delta`."""
    d_q, delta = q.new_zeros(q.shape), lse.new_zeros(lse.shape)
    d_k, d_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    for call in _calls(mask, q):
        rows, keys = call.queries, call.keys
        keywords = Keywords(
            **call.lengths(q.device),
            window_left=call.window[0],
            window_right=call.window[1],
            softmax_scale=scale,
            sinks=sinks,
            softcap=softcap,
        )
        d_q[rows], part_k, part_v, part_delta = attention_backward(
            d_out[rows], None, out[rows], lse.mT[rows].mT, q[rows], k[keys], v[keys], *keywords
        )
        delta.mT[rows] = part_delta.mT
        d_k.index_put_(keys, part_k.float(), accumulate=True)
        d_v.index_put_(keys, part_v.float(), accumulate=True)
    return d_q, d_k.to(k.dtype), d_v.to(v.dtype), delta


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.scalars = inputs[5:]


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    d_q, d_k, d_v, delta = _backward(d_out, *saved, *ctx.scalars)
    lse, sinks = saved[1], saved[-1]
    d_sinks = None if sinks is None else sink_gradient(sinks, lse, delta)
    return d_q, d_k, d_v, None, d_sinks, None, None


_forward.register_fake(lambda q, k, v, *_: (new_output(q, v), new_lse(q)))
_forward.register_autograd(_differentiate, setup_context=_remember)
_backward.register_fake(
    lambda d_out, out, lse, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v, lse))
)
