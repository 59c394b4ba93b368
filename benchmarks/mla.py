"""The shapes of DeepSeek's and Kimi's latent attention (MLA)."""

from __future__ import annotations

from functools import partial

from benchmarks.cases import Case, Layer, Request

EXTEND_FP8, PREFILL_FP8 = "MLA 70 queries, FP8", "MLA prefill, FP8"
EXPANDED, DECODE = "MLA prefill, 16-bit", "MLA decode"


def mla() -> list[Case]:
    """A short query on a chunk of context and a fresh prompt, both expanded; and latent decode."""
    packed = partial(Case, page_size=None)
    chunk_layer = Layer(12, 12, 192, causal=False, head_size_v=128)
    chunks = [
        packed(
            f"mla-12/extend-70-of-{keys}/{kv}",
            chunk_layer,
            (Request(70, keys),),
            kv,
            lse=True,
            listed_under=group,
        )
        for kv, group in (("bf16", EXPANDED), ("fp8", EXTEND_FP8))
        for keys in (16384, 11008)
    ]
    prompts = [
        packed(
            f"mla-16/prefill-1x8k/{kv}",
            Layer(16, 16, 192, head_size_v=128),
            (Request(8192, 8192),),
            kv,
            listed_under=group,
            bf16_peers=kv == "fp8",  # FA3 is slower in FP8 here.
        )
        for kv, group in (("bf16", EXPANDED), ("fp8", PREFILL_FP8))
    ]
    decodes = [
        Case(
            f"mla-{heads}/decode-{count}x{keys // 1024}k/bf16",
            Layer(heads, 1, 576, head_size_v=512, latent=True),
            (Request(1, keys),) * count,
            "bf16",
            page_size=64,
            listed_under=DECODE,
        )
        for heads, count, keys in ((16, 1, 32768), (16, 64, 4096), (128, 64, 4096))
    ]
    return chunks + prompts + decodes
