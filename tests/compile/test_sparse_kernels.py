"""The kernels of sparse MLA and of its indexer compile with no GPU, and fit their cards."""

import pytest
import torch

from attn_backend.kernels.cuda import indexer
from attn_backend.kernels.selection import FAMILIES
from attn_backend.spec import FP8, Limits, Problem
from tests.cards import CARDS
from tests.compile.binaries import compiled, disassembly, spilled_bytes

BF16 = torch.bfloat16
CACHES = {
    "bf16": {"kv_dtype": BF16},
    "fp8": {"kv_dtype": FP8},
    "fp8_ds_mla": {"kv_dtype": torch.uint8, "kv_format": "fp8_ds_mla"},
}
SAMPLE = {("sm_90", "fp8_ds_mla", 128), ("sm_86", "fp8_ds_mla", 128), ("sm_80", "bf16", 16)}


def sparse_layer(cache, heads):
    return Problem(
        q_heads=heads,
        kv_heads=1,
        head_size=576,
        value_size=512,
        q_dtype=BF16,
        out_dtype=BF16,
        latent=True,
        indexed=True,
        page_size=64,
        **CACHES[cache],
    )


def family_of(arch):
    return FAMILIES["hopper" if arch == "sm_90" else "turing" if arch == "sm_75" else "ampere"]


@pytest.mark.parametrize(
    ("arch", "cache", "heads"),
    [
        pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.exhaustive)
        for arch in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
        for cache in CACHES
        for case in ((arch, cache, 16), (arch, cache, 128))
    ],
)
def test_attention_fits_its_shared_memory_and_registers(arch, cache, heads):
    card, limits = CARDS[arch], Limits(requests=8, tokens=8, query_len=1)
    variant = family_of(arch).variant(card, sparse_layer(cache, heads), limits)
    built = variant.source, variant.target.arch
    assert variant.shared_bytes <= card.shared_bytes
    # hopper's PV warps give their spare registers to Q, and set a few aside in their epilogue.
    assert spilled_bytes(*built) <= (32 if arch == "sm_90" else 0) and not compiled(*built).slowdown
    code = disassembly(*built)
    assert ("HGMMA" if arch == "sm_90" else "HMMA.16816") in code and "LDGSTS" in code


@pytest.mark.parametrize(
    ("arch", "heads"),
    [
        ("sm_90", 64),
        ("sm_80", 32),
        *(pytest.param(a, 64, marks=pytest.mark.exhaustive) for a in ("sm_75", "sm_86", "sm_89")),
    ],
)
def test_the_indexer_scores_on_tensor_cores_and_spills_nothing(arch, heads):
    target = family_of(arch).target(CARDS[arch])
    sources = indexer.sources(target.isa, heads)
    assert not any(spilled_bytes(source, target.arch) for source in sources.values())
    assert ("HGMMA" if arch == "sm_90" else "HMMA") in disassembly(sources["score"], target.arch)
    assert not compiled(sources["score"], target.arch).slowdown
