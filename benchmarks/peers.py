"""vLLM's own kernels, called as its backends call them. vLLM is imported on first use."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from attn_backend.kv import KV_FORMATS, SCALE_BYTES
from benchmarks.cases import Request
from benchmarks.inputs import Inputs
from benchmarks.runner import Runner

FA3_SPLITS = (0, 32)  # what vLLM passes outside and inside CUDA graphs

# The Triton backend's settings. Importing its module would load most of vLLM, in every process
# that compiles, so a test holds these equal to it.
MIN_LAUNCH_GRID_SIZE_2D = 128
NUM_PAR_SOFTMAX_SEGMENTS = 16


def fa3_runners(inputs: Inputs) -> list[Runner]:
    forms = [inputs if inputs.indices is None else _in_pages_of_one(inputs, inputs.indices)]
    if inputs.case.bf16_peers:
        q, cache = inputs.q.bfloat16(), inputs.cache.bfloat16()
        forms.append(
            replace(inputs, case=replace(inputs.case, kv="bf16"), q=q, cache=cache, descale=None)
        )
    return [fa3_runner(form, splits) for form in forms for splits in FA3_SPLITS]


def _in_pages_of_one(inputs: Inputs, indices: torch.Tensor) -> Inputs:
    """FA3 takes each query of a sparse layer as a request, whose slots are its pages."""
    tokens, top_k = indices.shape
    layer = replace(inputs.case.layer, top_k=None)
    return replace(
        inputs,
        case=replace(inputs.case, layer=layer, requests=(Request(1, top_k),) * tokens, page_size=1),
        cache=inputs.cache.flatten(1, 2)[:, :, None],
        cu_seqlens_q=torch.arange(tokens + 1, dtype=torch.int32, device=inputs.device),
        seqused_k=indices.new_full((tokens,), top_k),
        block_table=indices,
        indices=None,
    )


def fa3_runner(inputs: Inputs, num_splits: int) -> Runner:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    case, layer = inputs.case, inputs.case.layer
    shared = {
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "max_seqlen_q": case.longest_query,
        "max_seqlen_k": case.longest_context,
        "causal": layer.causal,
        "window_size": (-1, -1) if layer.window is None else layer.reach,
        "num_splits": num_splits,
    }
    plan = partial(
        get_scheduler_metadata,
        batch_size=len(case.requests),
        num_heads_q=layer.q_heads,
        num_heads_kv=layer.kv_heads,
        headdim=layer.head_size - layer.value_size if layer.latent else layer.head_size,
        headdim_v=layer.value_size,
        cache_seqlens=inputs.seqused_k,
        qkv_dtype=case.dtype,
        page_size=case.page_size,
        **shared,
    )
    descale = inputs.descale
    if descale is not None:
        descale = descale.expand(len(case.requests), layer.kv_heads)
    attend = partial(
        flash_attn_varlen_func,
        **inputs.key_layout,
        return_softmax_lse=case.lse,
        softmax_scale=layer.scale,
        scheduler_metadata=plan(),
        q_descale=descale,
        k_descale=descale,
        v_descale=descale,
        s_aux=inputs.sinks,
        fa_version=3,
        **shared,
    )
    out = inputs.new_output()

    def attend_set(index: int) -> object:
        q, k, v = inputs.qkv(index)
        if not layer.latent:
            return attend(q, k, v, out=out[index])
        size = layer.value_size  # FA3 takes the columns that K shares with V apart from the rest.
        return attend(q[..., size:], k[..., size:], v, q_v=q[..., :size], out=out[index])

    return Runner(f"{case.kv}, num_splits={num_splits}", attend_set, out, plan)


def triton_runner(inputs: Inputs) -> Runner:
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention
    from vllm.v1.kv_cache_interface import get_kv_quant_mode

    case, layer = inputs.case, inputs.case.layer
    most_split_requests = MIN_LAUNCH_GRID_SIZE_2D // layer.kv_heads
    segments = (most_split_requests * MAX_3D_QUERY_LEN, layer.q_heads, NUM_PAR_SOFTMAX_SEGMENTS)
    scratch = partial(torch.empty, dtype=torch.float32, device=inputs.device)
    attend = partial(
        unified_attention,
        cu_seqlens_q=inputs.cu_seqlens_q,
        max_seqlen_q=case.longest_query,
        seqused_k=inputs.seqused_k,
        max_seqlen_k=case.longest_context,
        softmax_scale=layer.scale,
        causal=True,
        window_size=layer.reach,
        block_table=inputs.block_table,
        softcap=0,
        q_descale=inputs.q_descale,
        k_descale=inputs.descale,
        v_descale=inputs.descale,
        kv_quant_mode=get_kv_quant_mode(case.kv),
        sinks=inputs.sinks,
        seq_threshold_3D=most_split_requests,
        num_par_softmax_segments=NUM_PAR_SOFTMAX_SEGMENTS,
        softmax_segm_output=scratch((*segments, layer.head_size)),
        softmax_segm_max=scratch(segments),
        softmax_segm_expsum=scratch(segments),
    )
    out = inputs.new_output()

    def attend_set(index: int) -> object:
        q, k, v = inputs.qkv(index)
        if not case.kv_format:
            return attend(q, k, v, out=out[index])
        k_scales, v_scales = (x[..., -SCALE_BYTES:].view(torch.float32)[..., 0] for x in (k, v))
        k, v = (x.view(KV_FORMATS[case.kv][0].dtype) for x in (k, v))
        return attend(q, k, v, out=out[index], k_scale_cache=k_scales, v_scale_cache=v_scales)

    return Runner("unified_attention", attend_set, out)
