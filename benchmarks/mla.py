"""The shapes of DeepSeek's and Kimi's latent attention (MLA)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from attn_backend.kv import DS_MLA
from benchmarks.cases import Case, Layer, Request

EXTEND_FP8, PREFILL_FP8 = "MLA 70 queries, FP8", "MLA prefill, FP8"
EXPANDED, DECODE = "MLA prefill, 16-bit", "MLA decode"
SPARSE_DECODE, SPARSE_PREFILL = "sparse decode", "sparse prefill"
LONG_DECODE = "MLA decode, one request"
EXACT_QUERIES = "MLA decode, FP8 cache with bf16 q"
TOP_K = 2048

_latent = partial(Layer, kv_heads=1, head_size=576, head_size_v=512, latent=True)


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
            f"mla-{heads}/{'decode' if queries == 1 else f'verify-{queries}'}-64x4k/{kv}",
            _latent(heads),
            (Request(queries, 4096),) * 64,
            kv,
            listed_under=DECODE,
        )
        for heads, queries in ((16, 1), (16, 3), (128, 1), (128, 2))
        for kv in ("bf16", "fp8")
    ]
    # What `fp8_mla_queries` gains. No peer reads such a cache with a 16-bit q.
    exact_queries = [
        replace(case, name=f"{case.name}_e4m3", kv="fp8_e4m3", listed_under=EXACT_QUERIES)
        for case in decodes
        if case.kv == "fp8"
    ]
    alone = (Request(1, 32768),)
    long = Case("mla-16/decode-1x32k/bf16", _latent(16), alone, "bf16", listed_under=LONG_DECODE)
    return [*chunks, *prompts, long, *decodes, *exact_queries]


def sparse() -> list[Case]:
    """FlashMLA has no prefill on FP8 rows."""
    batches: dict[str, tuple[Request, ...]] = {
        f"decode-{count}": (Request(1, 16384),) * count for count in (1, 16, 128)
    }
    batches["prefill-4k-of-32k"] = (Request(4096, 32768),)
    return [
        Case(
            f"sparse-{heads}/{name}/{kv}",
            _latent(heads, top_k=TOP_K),
            requests,
            kv,
            listed_under=SPARSE_DECODE if decodes else SPARSE_PREFILL,
        )
        for heads in (16, 64, 128)
        for name, requests in batches.items()
        for decodes in [name.startswith("decode")]
        for kv in (("bf16", DS_MLA) if decodes else ("bf16",))
    ]
