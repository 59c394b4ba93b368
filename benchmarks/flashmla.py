"""FlashMLA's four kernels, called as vLLM's backends call them. vLLM is imported on first use."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

import torch
from torch.nn import functional

from attn_backend.spec import FP8
from benchmarks.inputs import Inputs
from benchmarks.runner import Runner

SPARSE_DECODE_HEADS = 64  # It takes a multiple of this.


def flashmla_runner(inputs: Inputs) -> Runner:
    ops = import_module("vllm.v1.attention.ops.flashmla")
    if inputs.indices is None:
        return (_dense_fp8 if inputs.case.dtype == FP8 else _dense)(ops, inputs)
    return (_sparse_fp8 if inputs.case.kv_format else _sparse)(ops, inputs, inputs.indices[:, None])


def _dense(ops: ModuleType, inputs: Inputs) -> Runner:
    """It plans inside its first call, which is not timed."""
    layer, by_request = inputs.case.layer, (len(inputs.case.requests), -1)
    schedule, _ = ops.get_mla_metadata()
    out = inputs.new_output()

    def attend_set(index: int) -> object:
        return ops.flash_mla_with_kvcache(
            inputs.q[index].unflatten(0, by_request),
            inputs.cache[index],
            inputs.block_table,
            inputs.seqused_k,
            layer.value_size,
            schedule,
            softmax_scale=layer.scale,
            causal=True,
            out=out[index].view(by_request[0], 1, -1, layer.value_size),
        )

    return Runner("flash_mla_with_kvcache", attend_set, out)


def _dense_fp8(ops: ModuleType, inputs: Inputs) -> Runner:
    case, layer = inputs.case, inputs.case.layer
    schedule = ops.get_mla_metadata_dense_fp8(
        inputs.seqused_k, case.longest_query * layer.q_heads, 1
    )
    descale = torch.ones(1, device=inputs.device)
    out = inputs.new_output()
    results = list(out)

    def attend_set(index: int) -> None:
        results[index], _ = ops.flash_mla_with_kvcache_fp8(
            inputs.q[index].unflatten(0, (len(case.requests), -1)),
            inputs.cache[index],
            inputs.block_table,
            inputs.seqused_k,
            layer.value_size,
            *schedule,
            softmax_scale=layer.scale,
            causal=True,
            descale_q=descale,
            descale_k=descale,
        )

    def collect() -> None:
        out.copy_(torch.stack(results).view_as(out))

    return Runner("flash_mla_with_kvcache_fp8", attend_set, out, collect=collect)


def _sparse(ops: ModuleType, inputs: Inputs, indices: torch.Tensor) -> Runner:
    layer, out = inputs.case.layer, inputs.new_output()

    def attend_set(index: int) -> object:
        rows = inputs.cache[index].flatten(0, 1)
        return ops.flash_mla_sparse_fwd(
            inputs.q[index], rows, indices, layer.scale, layer.value_size, out=out[index]
        )

    return Runner("flash_mla_sparse_fwd", attend_set, out)


def _sparse_fp8(ops: ModuleType, inputs: Inputs, indices: torch.Tensor) -> Runner:
    """The heads are padded beforehand, which spares it a copy that vLLM makes."""
    layer = inputs.case.layer
    padding = (0, 0, 0, -layer.q_heads % SPARSE_DECODE_HEADS)
    q, out = (functional.pad(x, padding)[:, :, None] for x in (inputs.q, inputs.new_output()))
    cache = inputs.cache.view(inputs.cache.numel()).view(inputs.cache.shape)  # It checks strides.
    schedule, _ = ops.get_mla_metadata()

    def attend_set(index: int) -> object:
        return ops.flash_mla_with_kvcache(
            q[index],
            cache[index],
            None,
            None,
            layer.value_size,
            schedule,
            softmax_scale=layer.scale,
            is_fp8_kvcache=True,
            indices=indices,
            out=out[index],
        )

    return Runner("flash_mla_with_kvcache", attend_set, out[:, :, 0, : layer.q_heads])
