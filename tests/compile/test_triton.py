"""The `triton` family compiles with no GPU, and fits each card's shared memory."""

import re

import pytest
import torch

from attn_backend import Limits, Problem
from attn_backend.spec import FP8, FP8_FNUZ
from tests.cards import CARDS

pytest.importorskip("triton")

from attn_backend.kernels.triton import variants
from attn_backend.kernels.triton.backward.variants import sources
from attn_backend.kernels.triton.launch import compile_for
from attn_backend.kernels.triton.tuning import tune, with_gathered_tiles

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DECODE, PREFILL = 4, 1024  # tokens, of 8 rows each
TENSOR_MEMORY_COLUMNS = 512  # on Blackwell
ARCHS = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
ARCHS += ["gfx942", "gfx950"]

# Each card's fullest tile, then the other paths on a card where they are tight.
SAMPLE = [
    ("sm_80", BF16, FP8, 256, PREFILL),
    ("sm_86", BF16, BF16, 128, PREFILL),
    ("sm_90", BF16, BF16, 256, PREFILL),
    ("gfx942", FP8_FNUZ, FP8_FNUZ, 256, PREFILL),
    ("gfx950", FP8, FP8, 256, PREFILL),
    ("sm_75", FP16, FP16, 256, PREFILL),
    ("sm_75", FP32, FP32, 576, PREFILL),
    ("sm_86", FP16, FP16, 256, DECODE),
    ("sm_86", BF16, BF16, 512, PREFILL),
    ("sm_100", BF16, BF16, 576, PREFILL),
]
EVERYTHING = [
    pytest.param(arch, *dtypes, head_size, tokens, marks=pytest.mark.exhaustive)
    for arch in ARCHS
    for dtypes in [(BF16, BF16), (FP16, FP8), (FP32, FP32)]
    for head_size in (64, 128, 256, 512, 576)
    for tokens in (DECODE, PREFILL)
]


def layer(q_dtype, kv_dtype, head_size, **fields):
    return Problem(
        q_heads=8,
        kv_heads=1,
        head_size=head_size,
        value_size=min(head_size, 512),
        q_dtype=q_dtype,
        kv_dtype=kv_dtype,
        out_dtype=BF16,
        **fields,
    )


@pytest.mark.parametrize(
    "page_size", [16, pytest.param(None, marks=pytest.mark.exhaustive)], ids=["paged", "contiguous"]
)
@pytest.mark.parametrize(
    ("arch", "q_dtype", "kv_dtype", "head_size", "tokens"), SAMPLE + EVERYTHING, ids=str
)
def test_attention_fits_and_uses_the_matrix_units(
    arch, q_dtype, kv_dtype, head_size, tokens, page_size
):
    card, problem = CARDS[arch], layer(q_dtype, kv_dtype, head_size, page_size=page_size)
    tiling = tune(card, problem, Limits(requests=1, tokens=tokens))
    kernel = compile_for(variants.attention_source(card, problem, tiling), card)
    assert kernel.metadata.shared <= card.shared_bytes
    if card.vendor == "amd":
        assert "v_mfma" in kernel.asm["amdgcn"]
        in_fp8 = re.search(r"v_mfma\w*_(fp8_fp8|f8f6f4)", kernel.asm["amdgcn"])
        assert bool(in_fp8) == (q_dtype.itemsize == 1)
    else:
        assert kernel.metadata.tmem_size <= TENSOR_MEMORY_COLUMNS
        has_tensor_cores = card.capability >= (8, 0) and q_dtype != FP32
        assert ("mma." in kernel.asm["ptx"]) == has_tensor_cores


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=() if arch in ("sm_80", "gfx942") else pytest.mark.exhaustive)
        for arch in ARCHS
    ],
)
def test_the_planner_the_merge_and_the_cache_write_fit(arch):
    card, problem = CARDS[arch], layer(BF16, BF16, 128)
    merge = variants.merge_source(problem, tune(card, problem, Limits(requests=1, tokens=1)))
    write = variants.write_source(BF16, FP8_FNUZ if arch == "gfx942" else FP8, 128, 128, True)
    for source in (variants.PLANNER, merge, write):
        assert compile_for(source, card).metadata.shared <= card.shared_bytes


@pytest.mark.parametrize(
    ("arch", "q_dtype", "kv_dtype", "head_size", "tokens"),
    [("sm_86", BF16, BF16, 576, DECODE), *EVERYTHING],
    ids=str,
)
def test_attention_fits_with_gathered_tiles(arch, q_dtype, kv_dtype, head_size, tokens):
    card, problem = CARDS[arch], layer(q_dtype, kv_dtype, head_size, page_size=16)
    limits = Limits(requests=4, tokens=tokens, query_len=tokens // 4)
    tiling = with_gathered_tiles(card, problem, tune(card, problem, limits))
    assert tiling.gathered_rows
    metadata = compile_for(variants.attention_source(card, problem, tiling), card).metadata
    assert metadata.shared <= card.shared_bytes
    assert card.vendor == "amd" or metadata.tmem_size <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=pytest.mark.exhaustive if arch != "gfx942" else ())
        for arch in ARCHS
    ],
)
def test_the_planner_and_the_merge_of_shared_prefixes_fit(arch):
    card, problem = CARDS[arch], layer(BF16, BF16, 128, page_size=16)
    tiling = with_gathered_tiles(card, problem, tune(card, problem, Limits(requests=2, tokens=2)))
    for source in (variants.SHARING_PLANNER, variants.merge_source(problem, tiling)):
        assert compile_for(source, card).metadata.shared <= card.shared_bytes


@pytest.mark.parametrize(
    ("arch", "kv_format", "head_size", "tokens"),
    [
        ("gfx942", "int_k8v4", 128, PREFILL),
        *(
            pytest.param(arch, *rest, marks=pytest.mark.exhaustive)
            for arch in ARCHS
            for rest in (
                ("int_k8v4", 256, PREFILL),
                ("int4_per_token_head", 96, DECODE),
                ("fp8_per_token_head", 128, PREFILL),
            )
        ),
    ],
)
def test_a_compact_caches_kernels_fit(arch, kv_format, head_size, tokens):
    card = CARDS[arch]
    problem = layer(BF16, torch.uint8, head_size, page_size=16, kv_format=kv_format)
    tiling = tune(card, problem, Limits(requests=1, tokens=tokens))
    write = variants.write_source(BF16, torch.uint8, head_size, head_size, True, kv_format)
    for source in (variants.attention_source(card, problem, tiling), write):
        assert compile_for(source, card).metadata.shared <= card.shared_bytes


@pytest.mark.parametrize(
    "arch",
    [pytest.param(arch, marks=pytest.mark.exhaustive if arch != "sm_86" else ()) for arch in ARCHS],
)
def test_the_kernels_of_sparse_mla_fit(arch):
    card, sparse = CARDS[arch], {"latent": True, "indexed": True, "kv_format": "fp8_ds_mla"}
    problem = layer(BF16, torch.uint8, 576, page_size=64, **sparse)
    tiling = tune(card, problem, Limits(requests=8, tokens=8, query_len=1))
    write = variants.write_source(BF16, torch.uint8, 576, 512, True, "fp8_ds_mla")
    for source in (variants.attention_source(card, problem, tiling), write):
        assert compile_for(source, card).metadata.shared <= card.shared_bytes


BACKWARD_SAMPLE = [("sm_90", 128, BF16, True), ("sm_75", 160, FP16, True)]
EVERY_BACKWARD = [
    pytest.param(arch, head_size, dtype, aligned, marks=pytest.mark.exhaustive)
    for arch in [*ARCHS, "gfx90a"]
    for head_size in (64, 128, 256)
    for dtype, aligned in ((FP16, True), (BF16, False), (FP32, True))
]


@pytest.mark.parametrize(
    ("arch", "head_size", "dtype", "aligned"), BACKWARD_SAMPLE + EVERY_BACKWARD, ids=str
)
def test_the_backward_kernels_fit(arch, head_size, dtype, aligned):
    card = CARDS[arch]
    for source in sources(card, layer(dtype, dtype, head_size, aligned=aligned)):
        metadata = compile_for(source, card).metadata
        assert metadata.shared <= card.shared_bytes
        assert card.vendor == "amd" or metadata.tmem_size <= TENSOR_MEMORY_COLUMNS
