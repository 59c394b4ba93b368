"""The hopper kernels compile with no GPU, fit the card and hold the intended instructions."""

import itertools
import re

import pytest
import torch

from attn_backend.jit import compiler
from attn_backend.jit.source import Source
from attn_backend.jit.structs import layout
from attn_backend.kernels.cuda.sm90 import HopperFamily
from attn_backend.kernels.cuda.sm90.target import ARCH
from attn_backend.kernels.cuda.variant import cache_write_source, planner_source
from attn_backend.spec import FP8, Limits, Problem
from tests.cards import CARDS
from tests.compile.binaries import compiled, disassembly, spilled_bytes

BF16, FP16 = torch.bfloat16, torch.float16
H100_SHARED_BYTES = 227 * 1024
DTYPES = [(BF16, BF16), (FP16, FP16), (FP8, FP8), (BF16, FP8), (FP16, FP8)]
SHARING = {"page_size": 16, "share_prefixes": True}


def variant(head_size, q_dtype, kv_dtype, query_len, *, group=8, out_dtype=BF16, **features):
    problem = Problem(
        q_heads=group,
        kv_heads=1,
        head_size=head_size,
        value_size={192: 128, 576: 512}.get(head_size, head_size),
        q_dtype=q_dtype,
        kv_dtype=kv_dtype,
        out_dtype=out_dtype,
        **features,
    )
    return HopperFamily().variant(
        CARDS["sm_90"], problem, Limits(requests=2, tokens=2 * query_len, query_len=query_len)
    )


DECODE = {
    "bf16-64": variant(64, BF16, BF16, 1),
    "fp8-64-32rows": variant(64, FP8, FP8, 4),
    "fp8_cache-128": variant(128, BF16, FP8, 1, out_dtype=torch.float32),
    "fp16-256-softcap": variant(256, FP16, FP16, 1, out_dtype=FP16, softcap=30.0),
    "fp8-80": variant(80, FP8, FP8, 1),
}
PREFILL = {
    "bf16-64": variant(64, BF16, BF16, 512),
    "fp8-64-window": variant(64, FP8, FP8, 512, window=(127, 0)),
    "bf16-96": variant(96, BF16, BF16, 512),
    "fp8-128": variant(128, FP8, FP8, 512),
    "fp16-128-invariant": variant(128, FP16, FP16, 512, softcap=30.0, batch_invariant=True),
    "bf16-128-shared": variant(128, BF16, BF16, 1, **SHARING),
    "fp8-192": variant(192, FP8, FP8, 512, group=1),
    "fp8_cache-256": variant(256, BF16, FP8, 512, group=16, out_dtype=torch.float32),
}


def disassemble(source):
    return disassembly(source, ARCH)


def test_every_variant_fits_shared_memory():
    windows = [{"window": (-1, 0)}, {"window": (127, 0)}, SHARING]
    sizes = (*range(16, 257, 16), 512, 576)
    choices = itertools.product(sizes, DTYPES, (1, 2, 4, 512), (1, 8, 16, 128), windows)
    for head_size, dtypes, query_len, group, window in choices:
        chosen = variant(head_size, *dtypes, query_len, group=group, **window)
        # Over half, or two blocks could share an SM.
        assert H100_SHARED_BYTES // 2 < chosen.shared_bytes <= H100_SHARED_BYTES


@pytest.mark.parametrize("name", DECODE)
def test_the_decode_kernel_streams_through_tensor_cores_without_spills(name):
    code = disassemble(DECODE[name].source)
    assert "HMMA.16816" in code and "LDGSTS.E.BYPASS.128" in code
    assert not re.search(r"\b(LDL|STL)\b", code)


@pytest.mark.parametrize("name", PREFILL)
def test_the_prefill_kernels_consumers_use_wgmma_and_spill_nothing_in_the_softmax(name):
    assert not compiled(PREFILL[name].source, ARCH).slowdown
    code = disassemble(PREFILL[name].source)
    consumers = code[code.index("USETMAXREG.TRY_ALLOC") : code.index("USETMAXREG.DEALLOC")]
    prefill = consumers[consumers.index("GMMA") :]
    assert "UTMALDG" in code and "HGMMA" in prefill
    assert ("QGMMA" in prefill) == name.startswith("fp8-")
    softmaxes = [block for block in re.split(r"\n\.L_", prefill) if block.count("MUFU.EX2") >= 24]
    assert softmaxes and not any(re.search(r"\b(LDL|STL)\b", block) for block in softmaxes)
    # A loop that only some lanes run costs the consumers their uniform registers.
    assert "BRA.DIV" not in prefill


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP8, FP8)], ids=["bf16", "fp8"])
@pytest.mark.parametrize("head_size", [512, 576])
def test_the_mla_kernel_uses_wgmma_and_spills_little(head_size, dtypes):
    source = variant(head_size, *dtypes, 1, group=16, latent=head_size == 576).source
    assert "HGMMA" in disassemble(source) and "UTMALDG" in disassemble(source)
    assert ("QGMMA" in disassemble(source)) == ((head_size, *dtypes) == (576, FP8, FP8))
    # The PV warps give registers up to hold Q, which gains more than their few spills cost.
    assert spilled_bytes(source, ARCH) <= 96
    assert not compiled(source, ARCH).slowdown


@pytest.mark.parametrize("name", DECODE)
def test_an_early_start_copies_and_writes_nothing_before_the_previous_kernel_ends(name):
    before, _ = disassemble(DECODE[name].source).split("ACQBULK")
    assert not re.search(r"\b(LDGSTS|STG|ATOMG|REDG)\b", before)
    assert ".CONSTANT" not in before  # loads that the compiler is free to move


@pytest.mark.parametrize(
    ("file", "struct", "source"),
    [
        ("schedule/planner/params.cuh", "PlanParams", planner_source(90)),
        ("params.cuh", "AttentionParams", planner_source(90)),
        ("kernels/write_cache.cu", "WriteParams", cache_write_source(BF16, FP8, 90)),
    ],
    ids=["plan", "attention", "write"],
)
def test_python_packs_each_member_where_cuda_reads_it(file, struct, source, monkeypatch):
    packer = layout(file, struct)
    checks = [f"static_assert(sizeof({struct}) == {packer.size});"]
    for field in packer.fields:
        packed = packer.pack({name: 0 if name != field else 0x7F7F7F for name in packer.fields})
        offset = next(index for index, byte in enumerate(packed) if byte)
        checks.append(f"static_assert(__INTADDR__(&(({struct}*)0)->{field}) == {offset});")
    files = {**compiler.files(), "kernels/probe.cu": "\n".join([f'#include "{file}"', *checks])}
    monkeypatch.setattr(compiler, "files", lambda: files)
    compiler.compile_source(Source("probe", source.config), ARCH)


def test_the_planner_compiles_without_spills():
    assert spilled_bytes(planner_source(90), ARCH) == 0
    assert spilled_bytes(planner_source(90, shares=True), ARCH) == 0
