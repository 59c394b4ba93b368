"""A plan on a kernel that also takes tensor maps of q, k and v."""

from __future__ import annotations

from attn_backend.kernels.cuda import planner
from attn_backend.kernels.cuda.schedule import CudaSchedule
from attn_backend.kernels.hopper.tensor_maps import MAP_BYTES, tensor_map
from attn_backend.spec import Operands


class MappedSchedule(CudaSchedule):
    _leading_sizes = (3 * MAP_BYTES,)
    _most_box_columns = 128

    def _leading_parameters(self, operands: Operands) -> bytes:
        q, k, v = operands[:3]
        if not k.numel():
            # A map needs some memory to describe, though no group will be read from it.
            k = v = self._memory[:1024].view(k.dtype)[: k.shape[-1]].view(1, 1, -1)
        columns, device = self._most_box_columns, self._device
        return (
            tensor_map(q, (self._prefill_tokens, self._problem.group_size, columns), device)
            + tensor_map(k, (planner.GROUP_KEYS, 1, columns), device)
            + tensor_map(v, (planner.GROUP_KEYS, 1, columns), device)
        )
