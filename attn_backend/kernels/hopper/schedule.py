"""A plan on the `hopper` family: its buffers, the planner's launch and the attention launch."""

from __future__ import annotations

from dataclasses import asdict

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.structs import layout
from attn_backend.kernels.cards import describe
from attn_backend.kernels.hopper import variants
from attn_backend.kernels.hopper.arguments import address, operand_arguments, scoring_arguments
from attn_backend.kernels.hopper.tensor_maps import MAP_BYTES, tensor_map
from attn_backend.kernels.hopper.tuning import Tuning
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

# These mirror `common/work.cuh`; a compile test holds them equal.
GROUP_KEYS = 16
UNIT_BYTES = 48
SHARE_BYTES = 80
QUEUE_BYTES = 16

_UNBOUNDED = 2**29  # longer than any request, and safe to add to a position


class HopperSchedule:
    def __init__(
        self, problem: Problem, limits: Limits, device: torch.device, tuning: Tuning
    ) -> None:
        self._problem, self._device = problem, device.index
        self._blocks = describe(device).multiprocessors
        variant = variants.attention_variant(problem, tuning)
        decode, prefill = tuning.decode, tuning.prefill
        group = problem.group_size
        decode_tokens = 0 if problem.batch_invariant else decode.rows // group
        self._prefill_tokens = prefill.rows // group if prefill else 0

        tiles = limits.requests + limits.tokens // (self._prefill_tokens or decode_tokens)
        units = tiles * problem.kv_heads
        partial_rows = 2 * self._blocks * variant.partial_rows
        counters = self._blocks * variants.ARRIVALS_PER_BLOCK + 1
        self._memory, buffers = _allocate(
            device,
            first_tile=4 * limits.requests,
            tiles=UNIT_BYTES * tiles,
            line=8 * (units + 1),
            decode_units=UNIT_BYTES * units,
            prefill_units=UNIT_BYTES * units if prefill else 0,
            decode_shares=SHARE_BYTES * self._blocks,
            prefill_shares=SHARE_BYTES * self._blocks,
            queue=QUEUE_BYTES,
            counters=4 * counters,
            partial_lse=4 * partial_rows,
            partial_rows=4 * partial_rows * problem.head_size,
        )
        left, right = (_UNBOUNDED if n < 0 else min(n, _UNBOUNDED) for n in problem.window)
        common = {**buffers, "group_size": group, "window_left": left, "window_right": right}
        self._plan_arguments: dict[str, float] = {
            **common,
            **asdict(tuning.costs),
            "kv_heads": problem.kv_heads,
            "blocks": self._blocks,
            "max_splits": 1 if problem.batch_invariant else limits.splits or self._blocks + 1,
            "capacity": tiles,
            "counter_count": counters,
            "decode_tokens": decode_tokens,
            "decode_keys": decode.keys,
            "decode_warp_shift": decode.warps.bit_length() - 1,
            "prefill_tokens": self._prefill_tokens,
            "prefill_keys": prefill.keys if prefill else 0,
            "prefill_alignment": prefill.keys if prefill and problem.batch_invariant else GROUP_KEYS,
        }
        self._run_arguments: dict[str, float] = {
            **common,
            "ticket": buffers["counters"],
            "arrivals": buffers["counters"] + 4,
            "page_size": problem.page_size or 0,
            "group_reciprocal": -(-(2**16) // group),
            "softcap": problem.softcap,
        }

        self._plan_layout = layout("plan/params.cuh", "PlanParams")
        self._run_layout = layout("common/params.cuh", "AttentionParams")
        self._planner = Kernel(
            variants.PLANNER,
            variants.ARCH,
            device.index,
            threads=variants.PLANNER_THREADS,
            parameter_sizes=[self._plan_layout.size],
        )
        self._attention = Kernel(
            variant.source,
            variants.ARCH,
            device.index,
            threads=variant.threads,
            shared_bytes=variant.shared_bytes,
            parameter_sizes=[*([3 * MAP_BYTES] if prefill else []), self._run_layout.size],
        )
        self._plan_has_landed = False

    def update(self, batch: Batch) -> None:
        padding = {"padded_queries": batch.padded_queries, "padded_keys": batch.padded_keys}
        self._plan_arguments.update(
            padding,
            requests=batch.requests,
            cu_seqlens_q=address(batch.cu_seqlens_q),
            cu_seqlens_k=address(batch.cu_seqlens_k),
            seqused_q=address(batch.seqused_q),
            seqused_k=address(batch.seqused_k),
            leftpad_k=address(batch.leftpad_k),
        )
        table = batch.block_table
        if table is not None:
            # No request reaches past its row of the table, whatever its length claims.
            self._plan_arguments["padded_keys"] = min(
                table.shape[1] * (self._problem.page_size or 0), _UNBOUNDED
            )
        self._run_arguments.update(
            padding,
            block_table=address(table),
            table_stride=0 if table is None else table.stride(0),
        )
        self._planner.launch(1, self._plan_layout.pack(self._plan_arguments), early=False)
        self._plan_has_landed = False

    def run(self, operands: Operands, scoring: Scoring) -> None:
        arguments = self._run_arguments
        arguments.update(operand_arguments(operands))
        arguments.update(scoring_arguments(scoring))
        parameters = self._run_layout.pack(arguments)
        if self._prefill_tokens:
            parameters = self._tensor_maps(operands) + parameters
        # An early start reads the plan, so the first run after planning starts in turn.
        self._attention.launch(self._blocks, parameters, early=self._plan_has_landed)
        self._plan_has_landed = True

    def _tensor_maps(self, operands: Operands) -> bytes:
        q, k, v = operands[:3]
        if not k.numel():
            # A map needs some memory to describe, though no group will be read from it.
            k = v = self._memory[:1024].view(k.dtype)[: k.shape[-1]].view(1, 1, -1)
        return (
            tensor_map(q, self._problem.group_size, self._prefill_tokens, self._device)
            + tensor_map(k, 1, GROUP_KEYS, self._device)
            + tensor_map(v, 1, GROUP_KEYS, self._device)
        )


def _allocate(device: torch.device, **sizes: int) -> tuple[torch.Tensor, dict[str, int]]:
    """One allocation, and the address of each named part of it."""
    offsets, total = {}, 0
    for name, size in sizes.items():
        offsets[name] = total
        total += size + -size % 256
    memory = torch.empty(total, dtype=torch.uint8, device=device)
    return memory, {name: memory.data_ptr() + offset for name, offset in offsets.items()}
