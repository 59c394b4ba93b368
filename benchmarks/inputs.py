"""A case's tensors: one batch, and enough sets of data that the L2 cache cannot serve them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from attn_backend.spec import FP8
from benchmarks.cases import Case

ROTATED_BYTES = 200e6
MOST_SETS = 256
FILL_ELEMENTS = 2**27


@dataclass(frozen=True)
class Inputs:
    """The sets share their lengths and block table, as the layers of a model do."""

    case: Case
    q: torch.Tensor  # [sets, tokens, q_heads, head_size]
    cache: torch.Tensor  # [sets, pages, page_size, kv_heads, 2 * head_size]: K, then V
    cu_seqlens_q: torch.Tensor
    seqused_k: torch.Tensor
    block_table: torch.Tensor
    sinks: torch.Tensor | None
    descale: torch.Tensor | None  # 1.0 for q, K and V in FP8

    @property
    def sets(self) -> int:
        return len(self.q)

    @property
    def device(self) -> torch.device:
        return self.q.device

    def qkv(self, index: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        k, v = self.cache[index].chunk(2, dim=-1)
        return self.q[index], k, v

    def new_output(self) -> torch.Tensor:
        """One output per set. It starts as NaN, so a row that is never written fails the check."""
        return torch.full(self.q.shape, math.nan, dtype=self.case.out_dtype, device=self.device)


def sets_to_rotate(set_bytes: int) -> int:
    return min(MOST_SETS, max(2, math.ceil(ROTATED_BYTES / set_bytes)))


def build_inputs(
    case: Case, device: torch.device | str = "cuda", *, sets: int | None = None, seed: int = 0
) -> Inputs:
    layer = case.layer
    table = _block_table(case, seed)
    pages = int(table.max()) + 1
    q_shape = (case.tokens, layer.q_heads, layer.head_size)
    page_shape = (case.page_size, layer.kv_heads, 2 * layer.head_size)
    if sets is None:
        elements = math.prod(q_shape) + (pages - 1) * math.prod(page_shape)
        sets = sets_to_rotate(elements * case.dtype.itemsize)
    generator = torch.Generator(device).manual_seed(seed)
    starts = [0, *accumulate(request.queries for request in case.requests)]
    contexts = [request.context for request in case.requests]
    return Inputs(
        case=case,
        q=_normal((sets, *q_shape), case.dtype, generator),
        cache=_normal((sets, pages, *page_shape), case.dtype, generator),
        cu_seqlens_q=torch.tensor(starts, dtype=torch.int32, device=device),
        seqused_k=torch.tensor(contexts, dtype=torch.int32, device=device),
        block_table=table.to(device),
        sinks=_normal((layer.q_heads,), case.out_dtype, generator) if layer.sinks else None,
        descale=torch.tensor(1.0, device=device) if case.dtype == FP8 else None,
    )


def _block_table(case: Case, seed: int) -> torch.Tensor:
    """Live pages are shuffled. Absent pages, and those that the window has left, are page 0."""
    first = torch.tensor([case.layer.first_key(r.first_position) for r in case.requests])
    last = torch.tensor([request.context - 1 for request in case.requests])
    columns = torch.arange(math.ceil(case.longest_context / case.page_size))
    live = (columns >= first[:, None] // case.page_size) & (
        columns <= last[:, None] // case.page_size
    )
    generator = torch.Generator().manual_seed(seed)
    table = torch.zeros(live.shape, dtype=torch.int32)
    table[live] = 1 + torch.randperm(int(live.sum()), generator=generator, dtype=torch.int32)
    return table


def _normal(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Drawn in pieces and rounded, since torch cannot draw FP8 and a cache can be gigabytes."""
    tensor = torch.empty(shape, dtype=dtype, device=generator.device)
    for piece in tensor.view(-1).split(FILL_ELEMENTS):
        piece.copy_(torch.randn(len(piece), generator=generator, device=generator.device))
    return tensor
