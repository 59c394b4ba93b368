"""A plan on a kernel that also takes tensor maps of q, k and v."""

from __future__ import annotations

import torch

from attn_backend.kernels.cuda.planner import RUN_KEYS
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.cuda.sm90.prefill_tuning import pad_for_prefill
from attn_backend.kernels.cuda.sm90.tensor_maps import MAP_BYTES, tensor_map
from attn_backend.kernels.cuda.variant import Variant
from attn_backend.spec import Limits, Operands, Problem


class TmaSchedule(CudaSchedule):
    _leading_sizes = (3 * MAP_BYTES,)

    def __init__(
        self, problem: Problem, limits: Limits, device: torch.device, variant: Variant
    ) -> None:
        super().__init__(problem, limits, device, variant)
        q_columns, k_columns, v_columns = self._box_columns()
        self._q_box = (self._prefill_tokens, problem.group_size, q_columns)
        self._k_box, self._v_box = (RUN_KEYS, 1, k_columns), (RUN_KEYS, 1, v_columns)

    def _box_columns(self) -> tuple[int, int, int]:
        """Of q, k and v: the slabs of `csrc/pipeline/tile.cuh`."""

        def slab(columns: int, dtype: torch.dtype) -> int:
            return (64 if columns * dtype.itemsize % 128 else 128) // dtype.itemsize

        padded = pad_for_prefill(self._problem)
        return (
            slab(padded.head_size, padded.q_dtype),
            slab(padded.head_size, padded.kv_dtype),
            slab(padded.value_size, padded.kv_dtype),
        )

    def _leading_parameters(self, operands: Operands) -> bytes:
        q, k, v = operands[:3]
        if self._problem.compact or self._problem.indexed:  # Their keys come without a map.
            return 3 * tensor_map(q, self._q_box, self._device)
        if not k.numel():
            # A map needs some memory to describe, though no key will be read from it.
            k = v = self._memory[:1024].view(k.dtype)[: k.shape[-1]].view(1, 1, -1)
        return (
            tensor_map(q, self._q_box, self._device)
            + tensor_map(k, self._k_box, self._device)
            + tensor_map(v, self._v_box, self._device)
        )
