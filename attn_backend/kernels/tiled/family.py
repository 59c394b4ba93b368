"""What the four families serve, and with which kernel."""

from __future__ import annotations

from functools import lru_cache

import torch

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda import decode
from attn_backend.kernels.cuda.family import CudaFamily, head_refusal
from attn_backend.kernels.cuda.sources import TYPES, Target, Tiles, Variant, attention_config
from attn_backend.kernels.tiled.generations import Generation, sm_bytes
from attn_backend.kernels.tiled.tuning import Tuner, control_bytes
from attn_backend.spec import FP8, Card, Limits, Problem

_LARGEST_HEAD = 256
_LOWEST_TILE = 64  # rows, on the prefill path


class TiledFamily(CudaFamily):
    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self.name = generation.name
        self._generation = generation
        self._variant = lru_cache(maxsize=1024)(self._choose)  # `attention` asks at every call.

    def target(self, card: Card) -> Target:
        return self._generation.target(card)

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if cause := head_refusal(problem, 16, _LARGEST_HEAD):
            return cause
        if problem.q_dtype == torch.bfloat16 and not self._generation.takes_bfloat16:
            return "its tensor cores lack bfloat16, so use float16"
        if problem.group_size > _LOWEST_TILE:
            tile = Tuner(self._generation, card, problem).prefill()
            if problem.group_size > (rows := tile.warps * tile.rows):
                return f"at this head size it takes at most {rows} query heads per KV head"
        return super().refusal(card, problem)

    def variant(self, card: Card, problem: Problem, limits: Limits) -> Variant:
        return self._variant(card, problem, decode.lean_rows(problem, limits))

    def _choose(self, card: Card, problem: Problem, lean_rows: int | None) -> Variant:
        # The lean kernel keeps q in registers, and would spill 32 rows of a head of 128.
        fits = lean_rows != 32 or problem.head_size == 64
        if lean_rows and fits and self._generation.copies_async and decode.serves(problem):
            target, most_bytes = self.target(card), self._generation.block_bytes(card)
            return decode.lean_variant(problem, lean_rows, target, most_bytes, sm_bytes(card))
        tuner = Tuner(self._generation, card, problem)
        tuning = tuner.tune(lean_rows)
        prefill = tuning.prefill
        tiles = Tiles(
            decode_rows=tuning.decode.rows,
            decode_keys=tuning.decode.keys,
            decode_warps=tuning.decode.warps,
            prefill_rows=prefill.warps * prefill.rows if prefill else 0,
            prefill_keys=prefill.keys if prefill else 0,
        )
        shared_bytes = int(tuning.shared_bytes(problem))
        config = attention_config(
            problem,
            self.target(card),
            tiles,
            operand=TYPES[self._operand(problem)],
            alibi=bool(problem.alibi),
            warps=tuning.warps,
            control_bytes=control_bytes(tuning.warps),
            shared_bytes=shared_bytes,
            decode_slots=tuning.decode.slots,
            prefill_warp_rows=prefill.rows if prefill else 0,
            prefill_slots=prefill.slots if prefill else 0,
        )
        return Variant(
            target=self.target(card),
            source=Source("tiled", config),
            threads=32 * tuning.warps,
            shared_bytes=shared_bytes,
            tiles=tiles,
            costs=tuner.costs(tuning),
            blocks_per_sm=tuner.blocks_per_sm(tuning),
        )

    def _operand(self, problem: Problem) -> torch.dtype:
        """What K and V become. Both 16-bit types hold every FP8 value."""
        if problem.kv_dtype != FP8:
            return problem.kv_dtype
        if not self._generation.has_tensor_cores:
            return torch.bfloat16  # It needs no float16 arithmetic, which sm_61 all but lacks.
        return torch.float16 if problem.q_dtype == FP8 else problem.q_dtype
