"""One feature at a time against the reference, so that a failure names its cause."""

import random
from dataclasses import replace
from typing import get_args

import pytest
import torch

from attn_backend.spec import FLOATS, FP8
from attn_backend.verify.case import Case, Descales, Layout, Logits, Strides
from tests.targets import on_every_family

pytestmark = on_every_family

DECODES = ((1, 1), (1, 300), (1, 64), (1, 1300), (1, 17))
ROUTES = {
    "decode": Case(lengths=DECODES),
    "decode_in_prefill_kernel": Case(lengths=DECODES, bounded=False),
    "prefill": Case(lengths=((150, 150), (33, 700), (129, 200))),
}
FEATURES = {
    "plain": {},
    "no_lse": {"lse": False},
    "not_causal": {"causal": False},
    "window": {"window": (127, 0)},
    "two_sided_window": {"window": (50, 20), "causal": False},
    "causal_caps_the_window": {"window": (50, 20)},
    "left_window_only": {"window": (5, -1), "causal": False},
    "right_window_only": {"window": (-1, 9), "causal": False},
    "wide_window": {"window": (500, 0)},
    "float_scale": {"scale": 0.031},
    "request_scales": {"scale": "request"},
    "fp8": {"q_dtype": FP8},
    "fp8_cache": {"kv_dtype": FP8},
    **{name: {"layout": name} for name in ("padded", "packed")},
    **{f"ragged_{name}": {"layout": name, "ragged": True} for name in get_args(Layout)},
    **{name: {"strides": name} for name in get_args(Strides)[1:]},
    **{f"page_{size}": {"page_size": size} for size in (48, 256, 528)},
    **{f"group_{size}": {"group_size": size} for size in (1, 2, 5, 7, 8, 16, 64)},
    "group_128": {"group_size": 128, "kv_heads": 1},
    **{f"sinks_{str(dtype)[6:]}": {"sinks": dtype} for dtype in FLOATS},
    **{f"descales_{name}": {"q_dtype": FP8, "descales": name} for name in get_args(Descales)},
    **{f"splits_{count}": {"num_splits": count} for count in (1, 3)},
    **{name: {"logits": name} for name in get_args(Logits)[1:]},
}
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
KERNELS = pytest.mark.parametrize("bounded", [True, False], ids=["decode", "prefill"])


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("route", ROUTES)
def test_matches_the_reference(target, route, feature):
    target.check(replace(ROUTES[route], **FEATURES[feature]))


@KERNELS
@pytest.mark.parametrize("layout", get_args(Layout))
@pytest.mark.parametrize(
    "lengths",
    [(), ((0, 0),), ((0, 50), (0, 0)), ((1, 0), (2, 0)), ((0, 0), (2, 1), (0, 9), (1, 40), (0, 0))],
    ids=["no_requests", "nothing", "no_queries", "no_keys", "some_empty"],
)
def test_empty_requests_and_batches(target, lengths, layout, bounded):
    target.check(Case(lengths=lengths, layout=layout, bounded=bounded, sinks=torch.float32))


@KERNELS
def test_many_hundreds_of_requests(target, bounded):
    rng = random.Random(0)
    queries = (0, 1, 1, 1, 2) if bounded else (0, 1, 1, 1, 1, 2, 5, 40)
    requests = 1100 if target.on_gpu else 300
    lengths = tuple((rng.choice(queries), rng.randrange(200)) for _ in range(requests))
    target.check(Case(lengths=lengths, bounded=bounded, scale="request"))


@DTYPES
@KERNELS
@pytest.mark.parametrize("logits", ["normal", "sharp", "early_peak", "late_peak"])
def test_one_long_request_merges_many_splits(target, logits, bounded, dtype):
    keys = 131_072 if target.on_gpu else 5_000
    case = Case(lengths=((1, keys),), kv_heads=1, group_size=8, sinks=torch.float32)
    target.check(replace(case, q_dtype=dtype, bounded=bounded, logits=logits))


@DTYPES
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("batch", ["prompt", "late_chunk", "busy"])
def test_more_work_than_one_wave_of_blocks(target, batch, head_size, dtype):
    size = 4096 if target.on_gpu else 128
    lengths = {
        "prompt": ((size, size),),
        "late_chunk": ((70, 16 * size),),
        "busy": (*((1, size // 4 + 37 * i) for i in range(24)), (size // 4, size), (3, 2 * size)),
    }[batch]
    target.check(Case(lengths=lengths, q_dtype=dtype, head_size=head_size, kv_heads=4))
