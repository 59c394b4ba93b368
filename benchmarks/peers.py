"""vLLM's own kernels, called as its backends call them. vLLM is imported on first use."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.inputs import Inputs
from benchmarks.runner import Runner

FA3_SPLITS = (0, 32)  # what vLLM passes outside and inside CUDA graphs

# The Triton backend's settings. Importing its module would load most of vLLM, in every process
# that compiles, so a test holds these equal to it.
MIN_LAUNCH_GRID_SIZE_2D = 128
NUM_PAR_SOFTMAX_SEGMENTS = 16


def fa3_runner(inputs: Inputs, num_splits: int) -> Runner:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    case, layer = inputs.case, inputs.case.layer
    shared = {
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "max_seqlen_q": case.longest_query,
        "max_seqlen_k": case.longest_context,
        "causal": True,
        "window_size": (-1, -1) if layer.window is None else layer.reach,
        "num_splits": num_splits,
    }
    plan = partial(
        get_scheduler_metadata,
        batch_size=len(case.requests),
        num_heads_q=layer.q_heads,
        num_heads_kv=layer.kv_heads,
        headdim=layer.head_size,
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
        seqused_k=inputs.seqused_k,
        block_table=inputs.block_table,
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
    return Runner(
        f"num_splits={num_splits}", lambda i: attend(*inputs.qkv(i), out=out[i]), out, plan
    )


def triton_runner(inputs: Inputs) -> Runner:
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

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
        q_descale=inputs.descale,
        k_descale=inputs.descale,
        v_descale=inputs.descale,
        kv_quant_mode=KVQuantMode.NONE if inputs.descale is None else KVQuantMode.FP8_PER_TENSOR,
        sinks=inputs.sinks,
        seq_threshold_3D=most_split_requests,
        num_par_softmax_segments=NUM_PAR_SOFTMAX_SEGMENTS,
        softmax_segm_output=scratch((*segments, layer.head_size)),
        softmax_segm_max=scratch(segments),
        softmax_segm_expsum=scratch(segments),
    )
    out = inputs.new_output()
    return Runner("unified_attention", lambda i: attend(*inputs.qkv(i), out=out[i]), out)
