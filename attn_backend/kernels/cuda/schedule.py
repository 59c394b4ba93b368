"""A plan on a CUDA family: its buffers, the planner's launch and the attention launch."""

from __future__ import annotations

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.structs import layout
from attn_backend.kernels import scratch
from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda import planner
from attn_backend.kernels.cuda.arguments import (
    KEY_SOURCES,
    address,
    operand_arguments,
    scoring_arguments,
)
from attn_backend.kernels.cuda.variant import PLANNER_THREADS, Variant, planner_source
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring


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
        partial_rows = planner.slots(self._blocks) * variant.tiles.slot_rows
        self._memory, buffers = _allocate(device, **planner.buffer_sizes(limits, fixed))
        self._scratch = scratch.allocate(4 * partial_rows * (problem.value_size + 2), device)
        self._plan_arguments = fixed | buffers
        self._run_arguments: dict[str, float] = {
            **self._plan_arguments,
            "partial_outputs": self._scratch.data_ptr(),
            "partial_totals": self._scratch.data_ptr() + 4 * partial_rows * problem.value_size,
            "tile_counter": buffers["counters"],
            "arrivals": buffers["counters"] + 4,
            "key_source": KEY_SOURCES.index(problem.key_source),
            "page_size": problem.page_size or 0,
            "group_reciprocal": -(-(2**16) // problem.group_size),
            "softcap": problem.softcap,
        }

        self._plan_layout = layout("schedule/planner/params.cuh", "PlanParams")
        self._run_layout = layout("params.cuh", "AttentionParams")
        self._planner = Kernel(
            planner_source(variant.target.isa),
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

    def update(self, batch: Batch) -> None:
        table = batch.block_table
        self._plan_arguments.update(planner.batch_arguments(batch, self._problem))
        self._run_arguments.update(
            padded_queries=batch.padded_queries,
            padded_keys=batch.padded_keys,
            block_table=address(table),
            table_stride=0 if table is None else table.stride(0),
        )
        self._planner.launch(1, self._plan_layout.pack(self._plan_arguments), early=False)
        self._may_start_early = False

    def run(self, operands: Operands, scoring: Scoring) -> None:
        arguments = self._run_arguments
        arguments.update(operand_arguments(operands))
        arguments.update(scoring_arguments(scoring))
        parameters = self._leading_parameters(operands) + self._run_layout.pack(arguments)
        # An early start reads the plan, so the first run after planning does not start early.
        self._attention.launch(self._blocks, parameters, early=self._may_start_early)
        self._may_start_early = self._starts_early

    def _leading_parameters(self, operands: Operands) -> bytes:
        return b""


def _allocate(device: torch.device, **sizes: int) -> tuple[torch.Tensor, dict[str, int]]:
    """One allocation, and the address of each named part of it."""
    offsets, total = {}, 0
    for name, size in sizes.items():
        offsets[name] = total
        total += size + -size % 256
    memory = torch.empty(total, dtype=torch.uint8, device=device)
    return memory, {name: memory.data_ptr() + offset for name, offset in offsets.items()}
