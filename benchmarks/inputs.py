"""A case's tensors: one batch, and enough sets of data that the L2 cache cannot serve them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from attn_backend import write_cache
from attn_backend.spec import FP8_CACHES
from benchmarks.cases import Case

ROTATED_BYTES = 200e6
MOST_SETS = 256
FILL_ELEMENTS = 2**27
QUERY_GAINS = {"normal": 1, "q-times-10": 10, "q-times-30": 30, "falling": 1}
FALL_PER_KEY = 0.1


@dataclass(frozen=True)
class Inputs:
    """The sets share their lengths and block table, as the layers of a model do."""

    case: Case
    q: torch.Tensor  # [sets, tokens, q_heads, head_size]
    cache: torch.Tensor  # [sets, pages, page_size, kv_heads, stored_size], or [sets, tokens, ...]
    cu_seqlens_q: torch.Tensor
    seqused_k: torch.Tensor
    cu_seqlens_k: torch.Tensor
    block_table: torch.Tensor | None
    sinks: torch.Tensor | None
    descale: torch.Tensor | None  # 1.0 for K and V in FP8
    indices: torch.Tensor | None = None  # [tokens, top_k]: slots

    @property
    def sets(self) -> int:
        return len(self.q)

    @property
    def device(self) -> torch.device:
        return self.q.device

    def qkv(self, index: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q[index], *self.case.split(self.cache[index])

    @property
    def q_descale(self) -> torch.Tensor | None:
        return self.descale if self.case.dtype == self.case.kv_dtype else None

    @property
    def key_layout(self) -> dict[str, Any]:
        """Where the keys lie, under the names that we and FA3 both give it."""
        if self.block_table is None:
            return {"cu_seqlens_k": self.cu_seqlens_k}
        return {"seqused_k": self.seqused_k, "block_table": self.block_table}

    def new_output(self) -> torch.Tensor:
        """One output per set. It starts as NaN, so a row that is never written fails the check."""
        shape = (*self.q.shape[:-1], self.case.layer.value_size)
        return torch.full(shape, math.nan, dtype=self.case.out_dtype, device=self.device)


def sets_to_rotate(set_bytes: int) -> int:
    return min(MOST_SETS, max(2, math.ceil(ROTATED_BYTES / set_bytes)))


def build_inputs(
    case: Case, device: torch.device | str = "cuda", *, sets: int | None = None, seed: int = 0
) -> Inputs:
    layer = case.layer
    contexts = [request.context for request in case.requests]
    key_rows: tuple[int, ...] = (sum(contexts),)
    table, keys = None, sum(contexts)
    if case.page_size is not None:
        table = _block_table(case, case.page_size, seed).to(device)
        key_rows = (int(table.max()) + 1, case.page_size)
        keys = math.prod(key_rows) - case.page_size  # Page 0 is never read.
    if layer.top_k:
        keys = min(keys, case.tokens * layer.top_k)
    q_shape = (case.tokens, layer.q_heads, layer.head_size)
    if sets is None:
        q_bytes = math.prod(q_shape) * case.dtype.itemsize
        sets = sets_to_rotate(q_bytes + keys * layer.kv_heads * case.token_bytes)
    generator = torch.Generator(device).manual_seed(seed)
    starts = [0, *accumulate(request.queries for request in case.requests)]
    inputs = Inputs(
        case=case,
        q=_normal((sets, *q_shape), case.dtype, generator, QUERY_GAINS[case.logits]),
        cache=_cache(case, (sets, *key_rows), generator),
        cu_seqlens_q=torch.tensor(starts, dtype=torch.int32, device=device),
        seqused_k=torch.tensor(contexts, dtype=torch.int32, device=device),
        cu_seqlens_k=torch.tensor([0, *accumulate(contexts)], dtype=torch.int32, device=device),
        block_table=table,
        sinks=_normal((layer.q_heads,), case.out_dtype, generator) if layer.sinks else None,
        descale=torch.tensor(1.0, device=device) if case.kv_dtype in FP8_CACHES else None,
        indices=_picked_slots(case, table, generator) if layer.top_k else None,
    )
    if case.logits == "falling":
        _make_logits_fall(inputs)
    return inputs


def _cache(case: Case, rows: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """In a compact cache a head's tokens lie together, as in an engine."""
    layer, device = case.layer, generator.device
    if not case.kv_format:
        return _normal((*rows, layer.kv_heads, layer.stored_size), case.kv_dtype, generator)
    shape = (*rows[:2], layer.kv_heads, rows[2], case.token_bytes)
    cache = torch.empty(shape, dtype=torch.uint8, device=device).transpose(2, 3)
    k, v = case.split(cache.flatten(0, 1))
    piece = FILL_ELEMENTS // (layer.kv_heads * layer.stored_size)
    for slots in torch.arange(math.prod(rows), device=device).split(piece):
        tokens = _normal((len(slots), layer.kv_heads, layer.stored_size), case.dtype, generator)
        write_cache(*layer.split(tokens), k, v, slots, kv_format=case.kv_format)
    return cache


def _picked_slots(
    case: Case, table: torch.Tensor | None, generator: torch.Generator
) -> torch.Tensor:
    """In no order. Every query must have `top_k` keys to pick from."""
    assert table is not None and case.page_size and case.layer.top_k
    slots = []
    for request, pages in zip(case.requests, table, strict=True):
        draws = torch.rand(
            request.queries, request.context, generator=generator, device=pages.device
        )
        picked = draws.add_(1).tril_(request.first_position).topk(case.layer.top_k).indices
        slots.append(pages[picked // case.page_size] * case.page_size + picked % case.page_size)
    return torch.cat(slots).int()


def _make_logits_fall(inputs: Inputs) -> None:
    """Spend two columns of each head on the ramp. bf16 holds a position as two base-256 digits."""
    table, page_size = inputs.block_table, inputs.case.page_size
    assert table is not None and page_size is not None
    in_order = torch.arange(table.shape[1] * page_size, device=inputs.device).view(-1, page_size)
    positions = in_order.new_zeros(inputs.cache.shape[1:3])
    positions[table.long()] = in_order
    digits = torch.stack([positions - positions % 256, positions % 256], dim=-1)
    inputs.cache[..., :2] = digits[:, :, None].to(inputs.cache.dtype)
    inputs.q[..., :2] = -FALL_PER_KEY / inputs.case.layer.scale


def _block_table(case: Case, page_size: int, seed: int) -> torch.Tensor:
    """Live pages are shuffled. Absent pages, and those that the window has left, are page 0."""
    first = torch.tensor([case.layer.first_key(r.first_position) for r in case.requests])
    last = torch.tensor([request.context - 1 for request in case.requests])
    columns = torch.arange(math.ceil(case.longest_context / page_size))
    live = (columns >= first[:, None] // page_size) & (columns <= last[:, None] // page_size)
    entries = torch.arange(live.numel()).view(live.shape)
    holders: dict[int, int] = {}  # of each stretch of shared keys, the first request to hold it
    for index, request in enumerate(case.requests):
        for name, end in request.prefixes:
            pages = end // page_size
            entries[index, :pages] = entries[holders.setdefault(name, index), :pages]
    distinct, places = entries[live].unique(return_inverse=True)
    generator = torch.Generator().manual_seed(seed)
    table = torch.zeros(live.shape, dtype=torch.int32)
    table[live] = 1 + torch.randperm(len(distinct), generator=generator, dtype=torch.int32)[places]
    return table


def _normal(
    shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator, deviation: float = 1
) -> torch.Tensor:
    """Drawn in pieces and rounded, since torch cannot draw FP8 and a cache can be gigabytes."""
    tensor = torch.empty(shape, dtype=dtype, device=generator.device)
    for piece in tensor.view(-1).split(FILL_ELEMENTS):
        drawn = torch.empty(len(piece), device=generator.device)
        piece.copy_(drawn.normal_(std=deviation, generator=generator))
    return tensor
