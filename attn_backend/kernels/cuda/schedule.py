"""A plan on a CUDA family: its buffers, the planner's launch and the attention launch."""

from __future__ import annotations

from itertools import accumulate

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.recording import current
from attn_backend.jit.structs import layout
from attn_backend.kernels import scratch
from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda import planner, sharing
from attn_backend.kernels.cuda.arguments import (
    KEY_SOURCES,
    NO_WRITE,
    address,
    layout_arguments,
    scoring_arguments,
    write_arguments,
)
from attn_backend.kernels.cuda.variant import PLANNER_THREADS, Variant, planner_source
from attn_backend.spec import Batch, CacheWrite, Limits, Operands, Problem, Scoring

_ALIGNMENT = 256


class CudaSchedule:
    _leading_sizes: tuple[int, ...] = ()
    """Of the kernel's parameters ahead of `AttentionParams`, which `_leading_parameters` gives."""

    def __init__(
        self, problem: Problem, limits: Limits, device: torch.device, variant: Variant
    ) -> None:
        self._problem, self._device = problem, device.index
        self._blocks = describe(device).multiprocessors * variant.blocks_per_sm
        self._blocks = min(self._blocks, planner.MOST_BLOCKS)
        self._starts_early = variant.target.starts_early
        fixed = planner.fixed_arguments(problem, limits, variant, self._blocks)
        self._prefill_tokens = fixed["prefill_tokens"]
        sizes = planner.buffer_sizes(limits, fixed)
        self._memory = torch.empty(_size(sizes), dtype=torch.uint8, device=device)
        buffers = _addresses(self._memory, sizes)
        slot_rows = planner.slots(self._blocks) * variant.tiles.slot_rows
        part_rows = sharing.parts(fixed) * problem.q_heads
        scratch_sizes = {
            "partial_outputs": 4 * problem.value_size * (slot_rows + part_rows),
            "partial_totals": 8 * (slot_rows + part_rows),
            "part_splits": sharing.SPLITS_BYTES * part_rows,
        }
        self._scratch = scratch.allocate(_size(scratch_sizes), device)
        plan = self._memory[buffers["sharing"] - self._memory.data_ptr() :][: sharing.PLAN_BYTES]
        self._saved_keys = plan.view(torch.int64)[1] if variant.shares else None
        # A request of several work tiles would read new tokens that another tile stores.
        one_tile = (limits.query_len or limits.tokens) <= fixed["decode_tokens"]
        self._can_write = variant.writes_cache and one_tile and problem.page_size is not None
        self._plan_arguments = {**fixed, **buffers, **planner.cost_arguments(problem, variant)}
        self._run_arguments: dict[str, float] = {
            **self._plan_arguments,
            **_addresses(self._scratch, scratch_sizes),
            "tile_counter": buffers["counters"],
            "prefix_merge": buffers["counters"] + 4,
            "arrivals": buffers["counters"] + 4 * planner.COUNTERS_BEFORE_ARRIVALS,
            "first_part_row": slot_rows,
            **NO_WRITE,
            "q_heads": problem.q_heads,
            "key_source": KEY_SOURCES.index(problem.key_source),
            "group_reciprocal": -(-(2**16) // problem.group_size),
            "softcap": problem.softcap,
        }

        self._plan_layout = layout("schedule/planner/params.cuh", "PlanParams")
        self._run_layout = layout("params.cuh", "AttentionParams")
        self._planner = Kernel(
            planner_source(variant.target.isa, variant.shares),
            variant.target.arch,
            device.index,
            threads=PLANNER_THREADS,
            parameter_sizes=[self._plan_layout.size],
        )
        self._attention = Kernel(
            variant.source,
            variant.target.arch,
            device.index,
            threads=variant.threads,
            shared_bytes=variant.shared_bytes,
            parameter_sizes=[*self._leading_sizes, self._run_layout.size],
        )
        self._may_start_early = False
        self._strides: tuple[object, ...] = ()

    def update(self, batch: Batch) -> None:
        arguments = planner.batch_arguments(batch, self._problem)
        self._plan_arguments.update(arguments)
        self._run_arguments.update(arguments, padded_keys=batch.padded_keys)
        self._planner.launch(1, self._plan_layout.pack(self._plan_arguments), early=False)
        self._may_start_early = False
        if current.recording:
            current.recording.given += vars(batch).values()

    def run(self, operands: Operands, scoring: Scoring) -> None:
        arguments = self._run_arguments
        q, k, v, out, lse = operands
        lse_strides = None if lse is None else lse.stride()
        strides = (q.stride(), k.stride(), k.shape, v.stride(), out.stride(), lse_strides)
        if strides != self._strides:
            arguments.update(layout_arguments(operands))
            self._strides = strides
        arguments["q"], arguments["k"], arguments["v"] = q.data_ptr(), k.data_ptr(), v.data_ptr()
        arguments["out"], arguments["lse"] = out.data_ptr(), address(lse)
        arguments.update(scoring_arguments(scoring))
        parameters = self._leading_parameters(operands) + self._run_layout.pack(arguments)
        arguments["slots"] = 0
        # An early start reads the plan, so the first run after planning does not start early.
        self._attention.launch(self._blocks, parameters, early=self._may_start_early)
        self._may_start_early = self._starts_early
        if current.recording:
            current.recording.given += (*operands, *vars(scoring).values())

    def take_over_writes(self) -> bool:
        self._plan_arguments["writes_cache"] = self._can_write
        return self._can_write

    def write_in_next_run(self, write: CacheWrite) -> None:
        self._run_arguments.update(write_arguments(write))

    def saved_keys(self) -> torch.Tensor | None:
        return self._saved_keys

    def _leading_parameters(self, operands: Operands) -> bytes:
        return b""


def _size(parts: dict[str, int]) -> int:
    return sum(size + -size % _ALIGNMENT for size in parts.values())


def _addresses(memory: torch.Tensor, parts: dict[str, int]) -> dict[str, int]:
    """Of the named parts of one allocation."""
    sizes = (size + -size % _ALIGNMENT for size in parts.values())
    return dict(zip(parts, accumulate(sizes, initial=memory.data_ptr()), strict=False))
