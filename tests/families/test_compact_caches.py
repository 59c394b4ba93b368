"""Caches whose rows carry their own scales, and e5m2, in every family."""

from dataclasses import replace

import pytest
import torch

from attn_backend import attention, new_cache, reference, write_cache
from attn_backend.kv import KV_FORMATS
from attn_backend.verify.case import Case
from tests.families.test_shared_prefixes import check as check_shared
from tests.families.test_shared_prefixes import tree
from tests.targets import (
    CUDA_FAMILIES,
    TARGETS,
    assert_right,
    assert_same_bits,
    emulated,
    interpreted,
    on,
)

BF16, FP16, E5M2 = torch.bfloat16, torch.float16, torch.float8_e5m2
K8V4, INT8, INT4, FP8, FNUZ = KV_FORMATS
QUICK = [emulated("hopper", "sm_90"), interpreted("sm_90")]
REST = [target for target in TARGETS if replace(target, on_request=False) not in QUICK]
on_quick = on([*QUICK, *REST])
on_all = on([*TARGETS, interpreted("sm_90", on_request=True)])

DECODES = ((1, 1), (1, 16), (1, 17), (0, 40), (1, 700), (1, 64), (1, 333))
DRAFTS = ((4, 18), (3, 3), (4, 513), (1, 90))
MIXED = ((1, 500), (150, 150), (2, 40), (70, 400), (3, 0))


def skip_unless_read(target, kv_format):
    if kv_format == FNUZ and target.family in CUDA_FAMILIES:
        pytest.skip("only AMD's cards store this format")


@on_quick
@pytest.mark.parametrize(
    "case",
    [
        Case(lengths=MIXED, kv_format=K8V4, head_size=128, sinks=BF16, scale="request"),
        Case(lengths=DECODES, kv_format=INT4, group_size=8, window=(127, 0), sinks=BF16),
    ],
    ids=["mixed", "decodes"],
)
def test_a_step(target, case):
    target.check(case)


@on_all
@pytest.mark.parametrize("kv_format", KV_FORMATS)
@pytest.mark.parametrize(
    "fields",
    [
        {"lengths": DECODES, "head_size": 128, "kv_heads": 4, "scale": "request", "ragged": True},
        {"lengths": DRAFTS, "group_size": 8, "sinks": BF16, "q_dtype": FP16, "page_size": 48},
        {"lengths": MIXED, "window": (100, 0), "sinks": BF16, "ragged": True, "descales": "head"},
    ],
    ids=["decodes", "drafts", "mixed"],
)
def test_every_format_serves_every_kind_of_step(target, kv_format, fields):
    skip_unless_read(target, kv_format)
    target.check(Case(kv_format=kv_format, **fields))


@on_all
@pytest.mark.parametrize(
    "fields",
    [
        {"lengths": DRAFTS, "head_size": 256, "kv_heads": 1},
        {"lengths": MIXED, "head_size": 256, "softcap": 20.0, "out_dtype": torch.float32},
        {"lengths": MIXED, "logits": "sharp", "causal": False, "q_dtype": FP16},
        {"lengths": ((1, 3000),), "logits": "rising", "kv_heads": 1},
        {"lengths": MIXED, "batch_invariant": True},
        {"lengths": ((40, 2500),), "kv_heads": 1, "head_size": 128, "bounded": False},
    ],
    ids=["drafts_256", "softcap_256", "sharp", "split_decode", "invariant", "split_prefill"],
)
def test_other_features_hold(target, fields):
    target.check(Case(kv_format=K8V4, **fields))


@on_all
@pytest.mark.parametrize(
    "fields",
    [
        {"head_size": 96, "kv_format": INT4},
        {"head_size": 80, "kv_format": K8V4, "alibi": "head"},
        {"head_size": 192, "value_size": 128, "kv_format": K8V4},
    ],
    ids=["96", "80", "192_128"],
)
def test_heads_that_are_no_power_of_two(target, fields):
    case = Case(lengths=MIXED, **fields)
    if target.family == "hopper":
        with pytest.raises(ValueError, match="compact cache"):
            target.check(case)
    else:
        target.check(case)


@on_all
@pytest.mark.parametrize("strides", ["side_by_side", "head_major"])
def test_other_layouts_are_read_or_refused(target, strides):
    case = Case(lengths=DRAFTS, kv_format=K8V4, strides=strides)
    if target.family in CUDA_FAMILIES:
        with pytest.raises(ValueError, match="new_cache"):
            target.check(case)
    else:
        target.check(case)


@on_all
@pytest.mark.parametrize("kv_format", [K8V4, FP8])
def test_shared_prefixes(target, kv_format):
    check_shared(target, tree(target, [(1, 1536), (24, 0)], kv_format=kv_format, scale="request"))


@on_all
@pytest.mark.parametrize("lengths", [DECODES, MIXED], ids=["decodes", "mixed"])
@pytest.mark.parametrize("q_dtype", [BF16, FP16], ids=str)
def test_e5m2(target, lengths, q_dtype):
    target.check(Case(lengths=lengths, q_dtype=q_dtype, kv_dtype=E5M2, descales="head"))


@on_all
@pytest.mark.parametrize("kv_format", [K8V4, INT8, FP8])
@pytest.mark.parametrize("lengths", [((1, 300),), ((90, 300),)], ids=["decode", "prefill"])
def test_rows_of_zeros_and_outliers(target, kv_format, lengths):
    inputs = target.build(Case(lengths=lengths, kv_format=kv_format, seed=1))
    k, v = inputs.tensors["k"], inputs.tensors["v"]
    tokens = torch.randn(2, 5, 2, 64, generator=torch.Generator().manual_seed(0))
    tokens[:, :2] = 0
    tokens[1, 2] *= 1000
    tokens[1, 3, :, 0] = 3000
    tokens[0, 4, :, 7] = 20
    keys = torch.tensor([3, 299, 150, 20, 77], device=target.device)
    slots = inputs.tensors["block_table"][0, keys // 16].long() * 16 + keys % 16
    write_cache(*tokens.to(target.device), k, v, slots, kv_format=kv_format, kernel="torch")
    assert_right(inputs, *inputs.attend(target.family), target.family)


def written(kernel, kv_format, tokens, sizes):
    """The cache after a write of `tokens`, to every third slot but for one that is skipped."""
    shape = {"pages": 4, "page_size": 32, "kv_heads": tokens.shape[1]}
    k, v = new_cache(
        kv_format, **shape, head_size=sizes[0], value_size=sizes[1], device=tokens.device
    )
    k.fill_(0xAB), v.fill_(0xAB)
    slots = torch.arange(len(tokens), device=tokens.device) * 3
    slots[-1] = -1
    write_cache(*tokens.split(sizes, -1), k, v, slots, kv_format=kv_format, kernel=kernel)
    return k, v


def odd_tokens(columns):
    tokens = torch.randn(40, 3, columns, generator=torch.Generator().manual_seed(0))
    tokens *= 2.0 ** torch.arange(-10, 10).repeat(2)[:, None, None]
    tokens[0], tokens[1] = 0, 1
    tokens[2, :, 0], tokens[3, :, 5] = 500, -500
    return tokens


@on_quick
@pytest.mark.parametrize(
    ("kv_format", "sizes", "dtype"),
    [
        (K8V4, (128, 128), BF16),
        (FP8, (64, 64), FP16),
        *(
            pytest.param(name, sizes, BF16, marks=pytest.mark.exhaustive)
            for name in KV_FORMATS
            for sizes in ((256, 256), (96, 96), (192, 128))
        ),
    ],
    ids=str,
)
def test_every_family_writes_the_same_pages(target, kv_format, sizes, dtype):
    skip_unless_read(target, kv_format)
    if target.family == "hopper" and sizes[0] not in (64, 128, 256):
        pytest.skip("the family leaves these heads to the next")
    tokens = odd_tokens(sum(sizes)).to(target.dtype(dtype))
    ours = written(target.family, kv_format, tokens.to(target.device), sizes)
    for cache, expected in zip(ours, written("torch", kv_format, tokens, sizes), strict=True):
        assert_same_bits(cache.cpu(), expected, kv_format)


@pytest.mark.parametrize(
    ("kv_format", "errors"),
    [
        (K8V4, (0.012, 0.15)),
        (INT8, (0.015, 0.015)),
        (INT4, (0.15, 0.15)),
        (FP8, (0.035, 0.035)),
        (FNUZ, (0.035, 0.035)),
    ],
)
def test_a_row_is_stored_as_closely_as_its_bits_allow(kv_format, errors):
    tokens = odd_tokens(256)
    caches = written("torch", kv_format, tokens, (128, 128))
    decoded = reference.decode(*caches, kv_format)
    for cache, rows, new, error in zip(caches, decoded, tokens.split(128, -1), errors, strict=True):
        used = torch.arange(39) * 3
        difference = rows.flatten(0, 1)[used] - new[:39]
        assert (difference.norm(dim=-1) <= error * new[:39].norm(dim=-1)).all()
        untouched = torch.ones(128, dtype=torch.bool).index_fill(0, used, False)
        assert (cache.flatten(0, 1)[untouched] == 0xAB).all()


@on_all
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_e5m2_rounds_to_nearest_even_and_saturates(target, dtype):
    tokens = torch.arange(2**16).to(torch.int16).view(target.dtype(dtype)).nan_to_num(0)
    tokens = tokens.view(-1, 2, 64).to(target.device)
    caches = torch.zeros(2, 32, 16, 2, 64, dtype=torch.uint8, device=target.device).view(E5M2)
    slots, descale = torch.arange(512, device=target.device), target.floats([0.75])
    write_cache(tokens, tokens, *caches, slots, v_descale=descale, kernel=target.family)
    for cache, exact in zip(caches, (tokens.float(), tokens.float() / descale), strict=True):
        assert_same_bits(cache.flatten(0, 1), exact.clamp(-57344, 57344).to(E5M2), "e5m2")


def test_a_traced_step_gives_the_same_result():
    def step(q, key, k, v):
        write_cache(key, key, k, v, torch.arange(5), kv_format=K8V4)
        lengths = {"cu_seqlens_q": ints([0, 5]), "seqused_k": ints([5]), "block_table": ints([[0]])}
        return attention(q, k, v, **lengths, causal=True, kv_format=K8V4)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    q, key = torch.randn(2, 5, 2, 64)
    shape = {"pages": 1, "page_size": 16, "kv_heads": 2, "head_size": 64}
    traced = torch.compile(step, backend="aot_eager", fullgraph=True)
    outs = [run(q, key, *new_cache(K8V4, **shape)) for run in (step, traced)]
    assert outs[0].any()
    assert_same_bits(*outs, "the output")
