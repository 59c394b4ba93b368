"""A batch's lengths, pages and scales, read to the host and checked there."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch

from attn_backend.spec import Batch, CacheWrite, Limits, Operands, Problem, Scoring, check_scale


@dataclass(frozen=True)
class Request:
    index: int
    first_row: int  # in a packed q; 0 in a padded one
    rows: int  # of q and out
    queries: int  # the leading rows that see keys
    first_key: int  # in a packed k, else in the request's own padded or paged keys
    keys: int

    def visible(self, row: int, window: tuple[int, int]) -> range:
        """The keys that `row` sees, counted from the request's first."""
        if not 0 <= row < self.queries:
            return range(0)
        left, right = window
        diagonal = row + self.keys - self.queries
        start = 0 if left < 0 else max(diagonal - left, 0)
        stop = self.keys if right < 0 else min(diagonal + right + 1, self.keys)
        return range(start, max(start, stop))


def read_requests(batch: Batch, problem: Problem, limits: Limits) -> list[Request]:
    """The requests of `batch`. Raises on a length that its storage or `limits` cannot hold."""
    count = batch.requests
    room = batch.padded_keys
    if batch.block_table is not None and problem.page_size is not None:
        room = batch.block_table.shape[1] * problem.page_size
    row_spans = _spans("cu_seqlens_q", batch.cu_seqlens_q, count, batch.padded_queries)
    key_spans = _spans("cu_seqlens_k", batch.cu_seqlens_k, count, room)

    rows, stored = [len(span) for span in row_spans], [len(span) for span in key_spans]
    queries = rows if batch.seqused_q is None else _bounded("seqused_q", batch.seqused_q, rows)
    ends = stored if batch.seqused_k is None else _bounded("seqused_k", batch.seqused_k, stored)
    pads = [0] * count if batch.leftpad_k is None else _bounded("leftpad_k", batch.leftpad_k, ends)
    keys = [end - pad for end, pad in zip(ends, pads, strict=True)]
    for what, lengths, bound, name in (
        ("query rows", rows, limits.query_len, "max_seqlen_q (limits.query_len)"),
        ("keys", keys, limits.key_len, "max_seqlen_k (limits.key_len)"),
    ):
        if bound is not None and max(lengths, default=0) > bound:
            raise ValueError(f"a request has {max(lengths)} {what}, but {name} is {bound}")
    return [
        Request(i, row_spans[i].start, rows[i], queries[i], key_spans[i].start + pads[i], keys[i])
        for i in range(count)
    ]


def _spans(name: str, edges: torch.Tensor | None, count: int, size: int) -> list[range]:
    if edges is None:
        return [range(size)] * count
    spans = [range(start, stop) for start, stop in pairwise(edges[: count + 1].tolist())]
    for i, span in enumerate(spans):
        if not 0 <= span.start <= span.stop:
            raise ValueError(
                f"{name} must be a running sum of lengths, but request {i} runs from "
                f"{span.start} to {span.stop}"
            )
    return spans


def _bounded(name: str, tensor: torch.Tensor, bounds: list[int]) -> list[int]:
    values: list[int] = tensor[: len(bounds)].tolist()
    for i, (value, bound) in enumerate(zip(values, bounds, strict=True)):
        if not 0 <= value <= bound:
            raise ValueError(f"{name}[{i}] is {value}; it must be from 0 to {bound}")
    return values


def check_storage(
    requests: list[Request], batch: Batch, problem: Problem, operands: Operands
) -> None:
    """Raise unless every row, key and page that `requests` will touch exists."""
    if batch.cu_seqlens_q is None or not requests:
        return
    last, stored = requests[-1], len(operands.k)
    if (end := last.first_row + last.rows) > len(operands.q):
        raise ValueError(f"cu_seqlens_q runs to row {end}, but q has {len(operands.q)}")
    if batch.block_table is None or problem.page_size is None:
        if (end := last.first_key + last.keys) > stored:
            raise ValueError(f"cu_seqlens_k runs to row {end}, but k has {stored}")
        return
    table = batch.block_table.cpu()
    for request in requests:
        start = request.first_key + request.visible(0, problem.window).start
        stop = request.first_key + request.visible(request.queries - 1, problem.window).stop
        if start < stop:
            pages = table[request.index, start // problem.page_size : -(-stop // problem.page_size)]
            if pages.min() < 0 or pages.max() >= stored:
                raise ValueError(
                    f"block_table[{request.index}] names a page outside the cache's {stored}"
                )


def check_scales(scoring: Scoring, batch: Batch) -> None:
    """Raise unless every scale and descale that the batch uses is positive and finite."""
    if scoring.request_scales is not None:
        check_scale(scoring.request_scales[: batch.requests].cpu(), "request_scales")
    for name in ("q_descale", "k_descale", "v_descale", "out_descale"):
        if (descale := getattr(scoring, name)) is not None:
            check_scale((descale[: batch.requests] if descale.dim() == 2 else descale).cpu(), name)


def check_write_values(write: CacheWrite) -> None:
    """Raise unless the slots exist, and the descales are positive and finite."""
    for name in ("k_descale", "v_descale"):
        if (descale := getattr(write, name)) is not None:
            check_scale(descale.cpu(), name)
    room = write.key_cache.shape[:2].numel()
    if len(write.slots) and (highest := int(write.slots.max())) >= room:
        raise ValueError(f"slots holds {highest}, but the cache has {room} slots")
