"""hopper's largest heads: MLA's heads of 192 and 128, its latent cache, and heads of 512."""

from dataclasses import replace

import pytest
import torch

from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.targets import EMULATED, TUNED

FP16 = torch.float16
EXPANDED = Case(
    lengths=((70, 900), (200, 200), (1, 77)), head_size=192, value_size=128, group_size=1
)
LATENT = Case(
    lengths=((1, 700), (0, 9), (3, 64), (1, 1), (2, 0), (1, 131)),
    head_size=576,
    value_size=512,
    latent=True,
    kv_heads=1,
    group_size=16,
    page_size=64,
)
HEAD_512 = replace(LATENT, head_size=512, latent=False, kv_heads=2, group_size=8, page_size=16)
PROMPTS = ((40, 200), (1, 300), (19, 19))
# Those that share a kernel are adjacent. The first of each shape runs by default.
CASES = {
    "expanded": replace(EXPANDED, layout="packed", causal=False),
    "expanded_decode": replace(EXPANDED, lengths=((1, 900), (1, 3)), group_size=8, ragged=True),
    "expanded_fp8": replace(EXPANDED, q_dtype=FP8, descales="head", ragged=True),
    "expanded_fp8_cache": replace(EXPANDED, kv_dtype=FP8, window=(300, 0), sinks=FP16),
    "latent": replace(LATENT, ragged=True, scale="request"),
    "latent_128_heads": replace(LATENT, group_size=128, sinks=FP16, descales="request"),
    "latent_96_heads": replace(LATENT, group_size=96, page_size=16, logits="falling"),
    "latent_prompt": replace(LATENT, lengths=((21, 150), (9, 9)), group_size=5, layout="packed"),
    "latent_window": replace(LATENT, window=(99, 0), layout="padded", logits="early_peak"),
    "latent_one_long": replace(LATENT, lengths=((1, 4000),), logits="sharp"),
    "latent_many": replace(LATENT, lengths=tuple((1, 7 * i) for i in range(40)), lse=False),
    "latent_fp8_cache": replace(LATENT, kv_dtype=FP8, descales="scalar", ragged=True),
    "latent_fp8": replace(LATENT, q_dtype=FP8, group_size=128, descales="request"),
    "latent_fp8_ragged": replace(LATENT, q_dtype=FP8, ragged=True, scale="request", sinks=FP16),
    "latent_fp8_window": replace(LATENT, q_dtype=FP8, window=(99, 0), lengths=PROMPTS, ragged=True),
    "latent_fp8_one_long": replace(LATENT, q_dtype=FP8, lengths=((1, 4000),), logits="sharp"),
    "latent_fp16": replace(LATENT, q_dtype=FP16, out_dtype=torch.float32, softcap=30.0),
    "latent_invariant": replace(LATENT, batch_invariant=True),
    "head_512": replace(HEAD_512, ragged=True, scale="request", sinks=FP16, strides="side_by_side"),
    "head_512_prompt": replace(
        HEAD_512, lengths=PROMPTS, group_size=5, layout="packed", logits="falling"
    ),
    "head_512_window": replace(
        HEAD_512, lengths=PROMPTS, window=(99, 0), layout="padded", ragged=True
    ),
    "head_512_64_heads": replace(HEAD_512, kv_heads=3, group_size=64, page_size=48, causal=False),
    "head_512_one_long": replace(HEAD_512, lengths=((1, 4000),), kv_heads=1, logits="sharp"),
    "head_512_many": replace(HEAD_512, lengths=tuple((1, i % 70) for i in range(400)), lse=False),
    "head_512_fp8_cache": replace(HEAD_512, kv_dtype=FP8, descales="head", ragged=True),
    "head_512_fp8": replace(
        HEAD_512, lengths=PROMPTS, q_dtype=FP8, descales="request", ragged=True
    ),
    "head_512_fp16": replace(HEAD_512, q_dtype=FP16, out_dtype=torch.float32, softcap=30.0),
    "head_512_invariant": replace(HEAD_512, lengths=PROMPTS, batch_invariant=True),
}
QUICK = ("expanded", "latent", "latent_128_heads", "latent_fp8_ragged", "head_512")


def _cases():
    for target in (*TUNED, *EMULATED):
        for name, case in CASES.items() if target.family == "hopper" else ():
            quick = name in QUICK
            marks = replace(target, on_request=False).marks if quick else target.marks
            yield pytest.param(target, case, marks=marks, id=f"{target}-{name}")


@pytest.mark.parametrize(("target", "case"), list(_cases()))
def test_matches_the_reference(target, case):
    target.check(case)
