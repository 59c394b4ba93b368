"""Let vLLM's Triton backend and ours each read the pages that the other wrote."""

from types import SimpleNamespace

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.attention.backends import triton_attn
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from attn_backend import attention, reference, write_cache
from attn_backend.integrations.vllm.backend import Backend
from attn_backend.kv import KV_FORMATS

HEADS, KV_HEADS, PAGE, KEYS, QUERIES = 4, 2, 16, 24, 3


def run(job, model_path):
    """By head size: the two backends' page sizes, and by writer the readers' relative errors."""
    if current_platform.is_cpu():
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        torch.accelerator.current_device_index = lambda: 0
    return {size: _exchange(job.settings["kv_cache_dtype"], size) for size in (64, 96)}


def _exchange(name, size):
    device = torch.device(current_platform.device_type)
    dtype = torch.float32 if current_platform.is_cpu() else torch.float16
    spec = AttentionSpec(
        block_size=PAGE,
        num_kv_heads=KV_HEADS,
        head_size=size,
        dtype=STR_DTYPE_TO_TORCH_DTYPE[name],
        kv_quant_mode=get_kv_quant_mode(name),
    )
    specs = [
        backend.customize_spec(spec) for backend in (triton_attn.TritonAttentionBackend, Backend)
    ]
    generator = torch.Generator().manual_seed(0)
    q, key, value = (
        torch.randn(count, heads, size, generator=generator).to(device, dtype)
        for count, heads in ((QUERIES, HEADS), (KEYS, KV_HEADS), (KEYS, KV_HEADS))
    )
    exact = reference.attention(q[None], key[None], value[None], causal=True)[0][0]
    lengths = {
        field: torch.tensor(values, dtype=torch.int32, device=device)
        for field, values in (
            ("cu_seqlens_q", [0, QUERIES]),
            ("seqused_k", [KEYS]),
            ("block_table", [[1, 2]]),
        )
    }
    slots = PAGE + torch.arange(KEYS, device=device)

    found = {"page bytes": [each.page_size_bytes for each in specs]}
    for writer in ("stock", "ours"):
        content = specs[0].state_content_bytes
        pages = torch.zeros(3, KV_HEADS, PAGE, content, dtype=spec.dtype, device=device)
        k, v = (
            pages.view(torch.uint8).transpose(1, 2).split(KV_FORMATS[name][0].row_bytes(size), -1)
        )
        stock = triton_attn.TritonAttentionImpl(HEADS, size, size**-0.5, KV_HEADS, None, None, name)
        stock._ensure_scale_caches(pages)  # The first call resets the pages' scales.
        if writer == "stock":
            stock.do_kv_cache_update(None, key, value, pages, slots)
        else:
            write_cache(key, value, k, v, slots, kv_format=name)
        theirs = stock.forward(None, q, None, None, pages, _metadata(lengths), torch.empty_like(q))
        ours = attention(q, k, v, **lengths, causal=True, kv_format=name)
        held = attention(q.float(), k, v, **lengths, causal=True, kv_format=name, kernel="torch")
        found[writer] = {
            "between readers": float((ours - theirs).norm() / exact.norm()),
            "our reader": float((ours - held).norm() / exact.norm()),
            "stock's reader": float((theirs - held).norm() / exact.norm()),
            "from exact": float((ours - exact).norm() / exact.norm()),
        }
    return found


def _metadata(lengths):
    unused = ("seq_threshold_3D", "num_par_softmax_segments", "mm_prefix_range_tensor")
    unused += ("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum")
    return SimpleNamespace(
        num_actual_tokens=QUERIES,
        max_query_len=QUERIES,
        query_start_loc=lengths["cu_seqlens_q"],
        max_seq_len=KEYS,
        seq_lens=lengths["seqused_k"],
        block_table=lengths["block_table"],
        causal=True,
        **dict.fromkeys((*unused, "rswa_prefix_lens", "rswa_window")),
    )
