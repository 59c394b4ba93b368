"""Restate a dense boolean mask as the lengths and the window that `attention` takes.

A causal mask with left padding, a window or a half-full cache fits the padded layout, and K and V
are read in place. Otherwise the keys that nobody sees are squeezed out of a copy, and each run of
queries that fits becomes a request of its own. A single query always fits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attn_backend.ops import attention

_PAGE = 16  # The tuned families take multiples of it.
_CHUNK_ELEMENTS = 1 << 24


class _Spans(NamedTuple):
    """Each query's keys, [batch, queries]: `size` of them, from `start` up to `stop`."""

    start: torch.Tensor
    stop: torch.Tensor
    size: torch.Tensor


@dataclass(frozen=True)
class Restated:
    keywords: dict[str, Any]
    key_order: torch.Tensor | None = None
    """[batch, a multiple of the page]: the keys to copy into pages. None for the padded layout."""

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """Tensors are in the padded layout. A query that sees no key gives 0."""
        if self.key_order is None:
            return attention(q, k, v, **self.keywords, **options)
        request = torch.arange(len(q), device=q.device)[:, None]
        k, v = (x[request, self.key_order].reshape(-1, _PAGE, *x.shape[2:]) for x in (k, v))
        out = attention(q.flatten(0, 1), k, v, **self.keywords, **options)
        return out.unflatten(0, q.shape[:2])


def restate(mask: torch.Tensor) -> Restated:
    """`mask` is [batch, queries, keys], and true where a query sees a key. It waits for the GPU."""
    rows = max(_CHUNK_ELEMENTS // (len(mask) * mask.shape[2]), 1)
    chunks = zip(*map(_spans, mask.split(rows, dim=1)), strict=True)
    spans = _Spans(*(torch.cat(parts, dim=1).cpu() for parts in chunks))
    for window in _windows(spans):
        if (lengths := _padded_lengths(spans, window)) is not None:
            return Restated({"window_size": window, **_as_lengths(lengths, mask.device)})
    return _as_runs(spans, mask.any(1))


def _spans(mask: torch.Tensor) -> _Spans:
    count, ones = mask.sum(2), mask.to(torch.uint8)
    stop = mask.shape[2] - ones.flip(2).argmax(2)
    return _Spans(ones.argmax(2), stop * (count > 0), count)


def _windows(spans: _Spans) -> list[tuple[int, int]]:
    """Causal, bidirectional, and causal within the longest span."""
    return [(-1, 0), (-1, -1), (max(int(spans.size.max()) - 1, 0), 0)]


def _padded_lengths(spans: _Spans, window: tuple[int, int]) -> dict[str, torch.Tensor] | None:
    """The lengths that give every query exactly its span under `window`, if there are any."""
    left, right = window
    seen, end = spans.size > 0, spans.stop[:, -1:]
    padding = spans.start.where(seen, end).amin(1, keepdim=True).minimum(end)
    after_diagonal = end + torch.arange(1 - seen.shape[1], 1)
    stop = after_diagonal if right == 0 else end
    start = padding if left < 0 else padding.maximum(after_diagonal - 1 - left)
    same_ends = (start == spans.start) & (stop == spans.stop)
    if (((stop - start).clamp(min=0) == spans.size) & (same_ends | ~seen)).all():
        return {"leftpad_k": padding[:, 0], "seqused_k": end[:, 0]}
    return None


def _as_runs(spans: _Spans, live: torch.Tensor) -> Restated:
    """`live` [batch, keys] is true where any query sees the key."""
    device, live = live.device, live.cpu()
    rank = torch.nn.functional.pad(live.cumsum(1), (1, 0))
    start, stop = rank.gather(1, spans.start), rank.gather(1, spans.stop)
    if not (stop - start == spans.size).all():
        raise ValueError(
            "attention_mask lets a query skip keys that others see, in the middle of its own; "
            "attn_backend takes one unbroken span of keys for each query, padding aside"
        )

    window, opens = min(
        ((window, _opens_a_run(start, stop, window)) for window in _windows(spans)),
        key=lambda choice: int(choice[1].sum()),
    )
    (first,) = opens.flatten().nonzero(as_tuple=True)
    edges = torch.cat([first, torch.tensor([opens.numel()])])
    pages = -(-live.shape[1] // _PAGE)
    order = live.argsort(dim=1, descending=True, stable=True)
    order = torch.nn.functional.pad(order, (0, pages * _PAGE - live.shape[1]))
    lengths = {
        "cu_seqlens_q": edges,
        "leftpad_k": start.flatten()[first],
        "seqused_k": stop.flatten()[edges[1:] - 1],
        "block_table": (first // opens.shape[1] * pages)[:, None] + torch.arange(pages),
    }
    keywords = {"window_size": window, "max_seqlen_q": int(edges.diff().max())}
    return Restated(keywords | _as_lengths(lengths, device), order.to(device))


def _opens_a_run(start: torch.Tensor, stop: torch.Tensor, window: tuple[int, int]) -> torch.Tensor:
    """True where a query's span does not follow from that of the query before, under `window`."""
    left, right = window
    next_stop = stop[:, :-1] + (right == 0)
    next_start = start[:, :-1] if left < 0 else start[:, :-1].maximum(next_stop - 1 - left)
    follows = (stop[:, 1:] == next_stop) & (start[:, 1:] == next_start)
    both_empty = (stop[:, 1:] == 0) & (stop[:, :-1] == 0)
    return torch.nn.functional.pad(~(follows | both_empty), (1, 0), value=True)


def _as_lengths(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device, torch.int32) for name, tensor in tensors.items()}
