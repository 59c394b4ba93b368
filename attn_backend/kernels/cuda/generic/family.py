"""What the four families serve, and with which kernel."""

from __future__ import annotations

from functools import lru_cache

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.family import CudaFamily, head_refusal
from attn_backend.kernels.cuda.generic import attention
from attn_backend.kernels.cuda.generic.generations import Generation, sm_bytes
from attn_backend.kernels.cuda.generic.tuning import Tuner
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.cuda.sm80 import decode, sparse_mla
from attn_backend.kernels.cuda.variant import Target, Variant
from attn_backend.kernels.sharing import can_share
from attn_backend.spec import Card, Limits, Problem

_LARGEST_HEAD = 256
_LOWEST_TILE = 64  # rows, on the prefill path


class GenericFamily(CudaFamily):
    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self.name = generation.name
        self._generation = generation
        self._variant = lru_cache(maxsize=1024)(self._choose)  # `attention` asks at every call.

    def target(self, card: Card) -> Target:
        return self._generation.target(card)

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if problem.indexed and not self._generation.copies_async:
            return "it has no kernel for indexed keys"
        if problem.indexed:
            return sparse_mla.refusal(problem) or super().refusal(card, sparse_mla.folded(problem))
        if cause := head_refusal(problem, 16, _LARGEST_HEAD):
            return cause
        if problem.q_dtype == torch.bfloat16 and not self._generation.takes_bfloat16:
            return "its tensor cores lack bfloat16, so use float16"
        if problem.group_size > _LOWEST_TILE:
            tile = Tuner(self._generation, card, problem).prefill()
            if problem.group_size > (rows := tile.warps * tile.rows):
                return f"at this head size it takes at most {rows} query heads per KV head"
        return super().refusal(card, problem)

    def multiplies_in_fp8(self, card: Card, problem: Problem) -> bool:
        return attention.multiplies_in_fp8(self._generation, card, problem)

    def variant(self, card: Card, problem: Problem, limits: Limits) -> Variant:
        if problem.indexed:
            rate = self._generation.bytes_per_ns
            return sparse_mla.variant(problem, self.target(card), rate, sm_bytes(card))
        shares = can_share(problem, limits)  # Shared prefixes take the prefill path.
        return self._variant(
            card, problem, None if shares else decode.decode_only_rows(problem, limits), shares
        )

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> CudaSchedule:
        variant = self.variant(describe(device), problem, limits)
        planned = sparse_mla.folded(problem) if problem.indexed else problem
        return CudaSchedule(planned, limits, device, variant)

    def _choose(
        self, card: Card, problem: Problem, decode_rows: int | None, shares: bool
    ) -> Variant:
        # The decode kernel keeps q in registers, and would spill 32 rows of a head of 128.
        fits = decode_rows != 32 or problem.head_size == 64
        if decode_rows and fits and self._generation.copies_async and decode.serves(problem):
            target, most_bytes = self.target(card), self._generation.block_bytes(card)
            return decode.variant(problem, decode_rows, target, most_bytes, sm_bytes(card))
        return attention.variant(self._generation, card, problem, decode_rows, shares)
