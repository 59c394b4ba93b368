"""Unusual heads and ALiBi on the ampere, turing, volta and pascal families."""

from dataclasses import replace

import pytest
import torch

from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.targets import EMULATED, TUNED, emulated, on

DECODE = Case(lengths=((1, 1290), (0, 5), (2, 19)), kv_heads=2, ragged=True, sinks=torch.float16)
MIXED = replace(DECODE, lengths=((137, 150), (1, 470), (20, 1500)), group_size=5)
SHAPES = {
    "head_16_fp8": {"head_size": 16, "q_dtype": FP8},
    "head_32_value_256": {"head_size": 32, "value_size": 256, "layout": "padded"},
    "head_80_alibi": {"head_size": 80, "alibi": "request", "causal": False, "softcap": 2.0},
    "head_96_fp8_cache": {"head_size": 96, "kv_dtype": FP8, "descales": "head"},
    "head_112_window": {"head_size": 112, "window": (40, 0), "logits": "rising"},
    "head_192_value_128": {"head_size": 192, "value_size": 128, "layout": "packed"},
    "head_256_value_48_fp8": {"head_size": 256, "value_size": 48, "q_dtype": FP8},
    "alibi_invariant": {"alibi": "head", "batch_invariant": True},
}
# These run by default: each matrix policy, and blocks of both four and eight warps.
QUICK = {"sm_61": "head_80_alibi", "sm_70": "head_32_value_256", "sm_86": "head_96_fp8_cache"}


def _cases():
    for target in (*TUNED, *EMULATED):
        if target.family == "hopper":
            continue
        for shape, fields in SHAPES.items():
            for route, case in (("decode", DECODE), ("mixed", MIXED)):
                quick = route == "mixed" and QUICK.get(target.emulated_as) == shape
                marks = replace(target, on_request=False).marks if quick else target.marks
                name = f"{target}-{shape}-{route}"
                yield pytest.param(target, replace(case, **fields), marks=marks, id=name)


@pytest.mark.parametrize(("target", "case"), list(_cases()))
def test_matches_the_reference(target, case):
    target.check(case)


@on([emulated("ampere", "sm_89")])
def test_an_fp8_prefill_on_adas_fp8_tensor_cores(target):
    lengths = ((1, 200), (90, 130))
    target.check(Case(lengths=lengths, q_dtype=FP8, head_size=96, descales="request"))
