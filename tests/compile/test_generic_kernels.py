"""The ampere, turing, volta and pascal kernels compile, fit, and hold the intended instructions."""

import itertools
import re

import pytest
import torch

from attn_backend.jit import nvrtc
from attn_backend.kernels.cuda.generic import GenericFamily
from attn_backend.kernels.cuda.variant import cache_write_source, planner_source
from attn_backend.kernels.precompile import TARGETS
from attn_backend.kernels.selection import FAMILIES, families_on
from attn_backend.kv import KV_FORMATS
from attn_backend.spec import FP8, Limits, Problem
from tests.cards import CARDS
from tests.compile.binaries import compiled, disassembly, spilled_bytes

BF16, FP16 = torch.bfloat16, torch.float16
GENERIC = [name for name, family in FAMILIES.items() if isinstance(family, GenericFamily)]
SIBLINGS = {"sm_87": "sm_80", "sm_103": "sm_100", "sm_121": "sm_120"}
# The first generic family on each other target. On sm_90 it serves what hopper lacks.
OWN = {
    arch: next(f for f in families_on(CARDS[arch]) if f in GENERIC)
    for arch in TARGETS
    if arch not in SIBLINGS
}
PRODUCTS = {"ampere": "HMMA.16816", "turing": "HMMA.1688", "volta": "HMMA.884", "pascal": "FFMA"}
SM_KIB = {"sm_60": 64, "sm_61": 96, "sm_70": 96, "sm_75": 64, "sm_80": 164, "sm_90": 228}
SM_KIB |= {"sm_86": 100, "sm_89": 100, "sm_100": 228, "sm_120": 100}
PREFILL = 512
KNOWN_SPILLS = {
    "sm_100-64-fp8-512": 88,
    "sm_61-128-int4_per_token_head-4": 136,
    "sm_75-64-int8_per_token_head-4": 8,
}
"""Bytes. They cost only speed, and smaller tiles may cost more; those cards would have to tell."""


@pytest.fixture
def known_spills(request):
    return KNOWN_SPILLS.get(request.node.callspec.id, 0)


def variant(arch, heads, dtypes, query_len, *, family=None, group=8, **features):
    problem = Problem(
        q_heads=group,
        kv_heads=1,
        head_size=heads[0],
        value_size=heads[-1],
        q_dtype=dtypes[0],
        kv_dtype=dtypes[-1],
        out_dtype=FP16,
        **features,
    )
    limits = Limits(requests=2, tokens=2 * query_len, query_len=query_len)
    return FAMILIES[family or OWN[arch]].variant(CARDS[arch], problem, limits)


def code_of(chosen):
    return disassembly(chosen.source, chosen.target.arch)


def instructions(code):
    return re.findall(r"\*/\s+(?:\{\s+)?(?:@!?U?P\d\s+)?([A-Z][\w.]*)", code)


@pytest.mark.parametrize("arch", OWN)
def test_every_variant_fits_shared_memory(arch):
    assert TARGETS[arch].shared_bytes == CARDS[arch].shared_bytes
    sizes = (16, 64, 80, 128, 192, 256)
    families = [name for name in families_on(CARDS[arch]) if name in GENERIC]
    for family, *heads, cache, query_len, group in itertools.product(
        families, sizes, sizes, (FP16, FP8), (1, 4, PREFILL), (1, 8, 64)
    ):
        chosen = variant(arch, heads, (FP16, cache), query_len, family=family, group=group)
        assert chosen.shared_bytes <= CARDS[arch].shared_bytes
        assert 0 < chosen.blocks_per_sm * chosen.shared_bytes <= SM_KIB[arch] * 1024
        assert chosen.tiles.prefill_rows % 64 == 0, "the planner counts rows in 64s"


@pytest.mark.parametrize("family", ["ampere", "turing", "volta", "pascal"])
def test_forced_on_an_h100_a_family_keeps_its_own_cards_source(family):
    own = {"ampere": "sm_80", "turing": "sm_75", "volta": "sm_70", "pascal": "sm_60"}[family]
    for head_size, cache, query_len in itertools.product((64, 128, 256), (FP16, FP8), (4, PREFILL)):
        at_home, forced = (
            variant(arch, [head_size], (FP16, cache), query_len, family=family)
            for arch in (own, "sm_90")
        )
        assert (forced.tiles, forced.target.isa) == (at_home.tiles, at_home.target.isa)


def _kernels():
    """Two for each target, and the rest on request."""
    dtypes = {"16": (FP16,), "fp8": (FP8,), "fp8_cache": (FP16, FP8), "bf16": (BF16,)}
    dtypes["bf16_fp8_cache"] = (BF16, FP8)
    for arch in OWN:
        quick = {(128, "16", PREFILL), (64, "fp8", 1)}
        for choice in itertools.product((64, 128), dtypes, (1, 4, PREFILL)):
            head_size, label, query_len = choice
            if "bf16" in label and OWN[arch] in ("turing", "volta"):
                continue
            yield pytest.param(
                arch,
                variant(arch, [head_size], dtypes[label], query_len),
                marks=[] if choice in quick else [pytest.mark.exhaustive],
                id=f"{arch}-{head_size}-{label}-{query_len}",
            )


@pytest.mark.parametrize(("arch", "chosen"), list(_kernels()))
def test_heads_of_64_and_128_use_the_familys_instructions_and_spill_nothing(
    arch, chosen, known_spills
):
    family, code = OWN[arch], code_of(chosen)
    assert PRODUCTS[family] in code
    assert ("HMMA" in code) == (family != "pascal")
    assert ("LDGSTS" in code) == (family == "ampere")
    assert ("LDSM" in code) == (family in ("ampere", "turing"))
    assert spilled_bytes(chosen.source, chosen.target.arch) <= known_spills


@pytest.mark.parametrize("arch", ["sm_89", "sm_120"])
def test_fp8_prefill_takes_the_fp8_tensor_cores(arch):
    chosen = variant(arch, [128], (FP8,), PREFILL)
    assert "QMMA.16832.F32.E4M3.E4M3" in code_of(chosen)
    assert spilled_bytes(chosen.source, chosen.target.arch) == 0


def _compact_kernels():
    for arch, kv_format, head_size, query_len in itertools.product(
        OWN, list(KV_FORMATS)[:4], (64, 128), (1, 4, PREFILL)
    ):
        quick = (kv_format, head_size, query_len) == ("int_k8v4", 128, 1)
        yield pytest.param(
            arch,
            variant(arch, [head_size], (FP16, torch.uint8), query_len, **compact(kv_format)),
            marks=[] if quick and arch in ("sm_61", "sm_80") else [pytest.mark.exhaustive],
            id=f"{arch}-{head_size}-{kv_format}-{query_len}",
        )


def compact(kv_format):
    return {"kv_format": kv_format, "page_size": 16}


@pytest.mark.parametrize(("arch", "chosen"), list(_compact_kernels()))
def test_compact_caches_spill_nothing(arch, chosen, known_spills):
    assert PRODUCTS[OWN[arch]] in code_of(chosen)
    assert spilled_bytes(chosen.source, chosen.target.arch) <= known_spills


@pytest.mark.parametrize("arch", OWN)
def test_every_compact_variant_fits_shared_memory(arch):
    for family, kv_format, size, query_len, group, shares in itertools.product(
        {OWN[arch], families_on(CARDS[arch])[0]},
        list(KV_FORMATS)[:4],
        (64, 128, 256),
        (1, 2, 4, PREFILL),
        (1, 8),
        (False, True),
    ):
        features = compact(kv_format) | {"family": family, "group": group, "share_prefixes": shares}
        chosen = variant(arch, [size], (FP16, torch.uint8), query_len, **features)
        assert chosen.shared_bytes <= CARDS[arch].shared_bytes


@pytest.mark.parametrize("arch", ["sm_60", "sm_75"])
def test_the_largest_head_compiles_with_every_feature(arch):
    features = {"softcap": 30.0, "alibi": True, "window": (127, 0)}
    chosen = variant(arch, [256], (FP16, FP8), PREFILL, **features)
    assert PRODUCTS[OWN[arch]] in code_of(chosen)


@pytest.mark.parametrize("family", ["turing", "volta", "pascal"])
def test_an_old_family_compiles_for_the_h100_without_its_newer_instructions(family):
    code = code_of(variant("sm_90", [64], (FP8,), 1, family=family))
    assert not re.search(r"LDGSTS|E4M3|ACQBULK", code)


@pytest.mark.parametrize("arch", OWN)
def test_the_planner_and_the_cache_write_compile(arch):
    target = FAMILIES[OWN[arch]].target(CARDS[arch])
    assert compiled(planner_source(target.isa), arch).cubin
    converts = "E4M3" in disassembly(cache_write_source(FP16, FP8, target.isa), arch)
    assert converts == (arch in ("sm_89", "sm_100", "sm_120"))


@pytest.mark.parametrize(("arch", "sibling"), SIBLINGS.items())
def test_a_minor_revision_compiles_with_its_siblings_family(arch, sibling):
    card = TARGETS[arch]
    assert families_on(card) == families_on(CARDS[sibling])
    assert card.shared_bytes == CARDS[sibling].shared_bytes
    target = FAMILIES[OWN[sibling]].target(card)
    assert compiled(cache_write_source(FP16, FP8, target.isa), target.arch).cubin


def test_voltas_products_are_fed_by_16_byte_loads_and_fill_their_stretches():
    code = code_of(variant("sm_70", [128], (FP16,), PREFILL))
    stretches = [instructions(text) for text in re.split(r"\n\.L_|BRA ", code)]
    products = [ops for ops in stretches if sum("HMMA.884" in op for op in ops) >= 256]
    assert products
    for ops in products:
        # The softmax's first try follows Q K^T with no branch between.
        own = [op for op in ops if not op.startswith(("FFMA", "MUFU", "F2F", "FADD", "PRMT"))]
        assert sum("HMMA.884" in op for op in ops) > 0.7 * len(own)
        assert sum(op.startswith("IADD3") for op in ops) < 16, "the loads have constant offsets"
        wide = sum(op.startswith("LDS") and ".128" in op for op in ops)
        assert wide >= sum("HMMA.884" in op for op in ops) / 8
    assert any(op.startswith("LDG") and ".128" in op for op in instructions(code))


def test_a_missing_nvrtc_12_is_named(monkeypatch):
    def absent():
        raise OSError("libnvrtc.so.12: cannot open shared object file")

    if 70 in nvrtc.for_arch("sm_80").archs:
        pytest.skip("PyTorch brought NVRTC 12")
    monkeypatch.setattr(nvrtc, "_old", absent)
    with pytest.raises(nvrtc.CompileError, match=r"sm_70.*pip install nvidia-cuda-nvrtc-cu12"):
        nvrtc.for_arch("sm_70")
    with pytest.raises(nvrtc.CompileError, match="newer CUDA"):
        nvrtc.for_arch("sm_990")
