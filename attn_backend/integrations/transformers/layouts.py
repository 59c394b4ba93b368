"""The ways to hand a masked batch to `attention`, none of which needs a dense mask.

Each takes q, k and v as [batch, tokens, heads, columns], is differentiable, and can be traced. A
query that sees no key gives 0.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers.utils.import_utils import is_tracing

from attn_backend.integrations.transformers.patterns import Pattern
from attn_backend.ops import attention

Tensor = torch.Tensor


class Layout(Protocol):
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        softmax_scale: float | None,
        sinks: Tensor | None,
        softcap: float,
    ) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Padded:
    """Each row's keys are one span, which is read in place."""

    window: tuple[int, int]
    lengths: dict[str, Tensor]
    """Keywords of `attention`, [batch]."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        options |= {name: value.to(q.device) for name, value in self.lengths.items()}
        return attention(q, k, v, window_size=self.window, **options)


@dataclass(frozen=True, eq=False)
class Reversed:
    """Right padding, which is left padding when read backwards.

    `attention` aligns a request's last query with its last key, and these queries run past it.
    """

    backwards: Padded

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self.backwards.attend(q.flip(1), k.flip(1), v.flip(1), **options).flip(1)


@dataclass(frozen=True, eq=False)
class Compacted:
    """All of a row's queries see the same keys, which are copied to the front."""

    order: Tensor  # [batch, keys]
    compact: Padded

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        index = torch.arange(len(q), device=q.device)[:, None], self.order.to(q.device)
        return self.compact.attend(q, k[index], v[index], **options)


@dataclass(frozen=True, eq=False)
class Packed:
    """Each sequence of a packed batch is a request."""

    window: tuple[int, int]
    cu_seqlens: Tensor
    max_seqlen: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        cu_seqlens = self.cu_seqlens.to(q.device)
        return attention(
            *(x.flatten(0, 1) for x in (q, k, v)),
            cu_seqlens_q=cu_seqlens,
            cu_seqlens_k=cu_seqlens,
            max_seqlen_q=self.max_seqlen,
            max_seqlen_k=self.max_seqlen,
            window_size=self.window,
            **options,
        ).unflatten(0, q.shape[:2])


def padded(window: tuple[int, int], **lengths: Tensor) -> Padded:
    return Padded(window, {name: value.to(torch.int32) for name, value in lengths.items()})


def packed(pattern: Pattern) -> Packed:
    ids = pattern.sequence_ids
    assert ids is not None
    opens = torch.nn.functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)
    edges = torch.nn.functional.pad(opens.flatten(), (0, 1), value=True).nonzero()[:, 0]
    longest = ids.shape[1] if is_tracing(ids) else int(edges.diff().max())
    return Packed(pattern.window, edges.to(torch.int32), longest)


def same_keys_for_all(seen: Tensor) -> Layout:
    """Every query of a row sees the keys where `seen` [batch, keys] is true."""
    start, stop, unbroken = _span(seen)
    if not is_tracing(seen) and unbroken:
        return padded((-1, -1), leftpad_k=start, seqused_k=stop)
    order = seen.argsort(dim=1, descending=True, stable=True)
    return Compacted(order, padded((-1, -1), seqused_k=seen.sum(1)))


def under_padding(
    window: tuple[int, int], live: Tensor, queries: int, end: Tensor
) -> Layout | None:
    """None if no layout fits. It waits for the device.

    `live` [batch, keys] is false at padding. The last query is at key `end - 1`, for `end` [batch].
    """
    keys = live.shape[1]
    live = live & (torch.arange(keys, device=live.device) < end[:, None])
    start, stop, unbroken = _span(live)
    empty = start == stop
    start, stop = start.where(~empty, end), stop.where(~empty, end)
    # Backwards, the left padding's queries come last and are left out. They must see no key.
    reversible = (end == queries) & (empty | (start == 0) | (window[1] == 0))
    has_spans, left_only, can_reverse = torch.stack(
        [unbroken, (stop == end).all(), reversible.all()]
    ).tolist()
    if has_spans and left_only:
        return padded(window, leftpad_k=start, seqused_k=end)
    if has_spans and can_reverse:
        lengths = {"leftpad_k": keys - stop, "seqused_k": keys - start, "seqused_q": end - start}
        return Reversed(padded((window[1], window[0]), **lengths))
    return None


def _span(seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's true values start and stop, and whether every row has them in one span."""
    so_far = seen.cumsum(1)
    count = so_far[:, -1]
    start = (so_far == 0).sum(1)
    stop = torch.where(count > 0, (so_far < count[:, None]).sum(1) + 1, start)
    return start, stop, (stop - start == count).all()
