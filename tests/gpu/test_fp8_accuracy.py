"""In FP8 the measure of error is FlashAttention-3's, as vLLM ships it."""

from dataclasses import replace

import pytest
import torch

from attn_backend import reference
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from attn_backend.verify.inputs import build
from tests.targets import on_tuned_families

# The peer may read unused slots, so they hold zeros. Each case has a thousand row-heads or more,
# which keeps the scatter of the ratio well inside its margin.
BASE = Case(
    lengths=(), q_dtype=FP8, kv_heads=4, group_size=8, descales="request", poison=0.0, lse=False
)
DECODE = replace(BASE, lengths=tuple((1, 500 + 97 * i) for i in range(48)))
PREFILL = replace(BASE, lengths=((700, 700), (256, 4000)))
LONG = replace(BASE, lengths=((256, 131_072),), kv_heads=1, head_size=128, num_splits=1)
CASES = {
    "decode": DECODE,
    "decode, head 128, sharp": replace(DECODE, head_size=128, logits="sharp"),
    "decode, head 256": replace(DECODE, head_size=256),
    "decode, window and sinks": replace(DECODE, window=(127, 0), sinks=torch.bfloat16),
    "decode, mixed kernel": replace(DECODE, bounded=False),
    "prefill": PREFILL,
    "prefill, head 128, sharp": replace(PREFILL, head_size=128, logits="sharp"),
    "prefill, head 128, rising": replace(PREFILL, head_size=128, logits="rising"),
    "prefill, head 256": replace(PREFILL, head_size=256),
    "prefill, window and sinks": replace(PREFILL, window=(127, 0), sinks=torch.bfloat16),
    "long": LONG,
    "long, sharp": replace(LONG, logits="sharp"),
    "long, early peak": replace(LONG, logits="early_peak"),
    "long, late peak": replace(LONG, logits="late_peak"),
}
ONE_ROUNDING = torch.finfo(torch.bfloat16).eps / 2


def attend_with_fa3(flash_attn, inputs):
    tensors = dict(inputs.tensors)
    return flash_attn.flash_attn_varlen_func(
        q=tensors.pop("q")[: sum(inputs.rows)],
        s_aux=tensors.pop("sinks", None),
        max_seqlen_q=max(inputs.rows),
        max_seqlen_k=max(keys for _, keys in inputs.case.lengths),
        fa_version=3,
        **tensors,
    )


@on_tuned_families
@pytest.mark.timeout(180, method="thread")
def test_fp8_error_is_within_a_tenth_of_fa3s(target):
    """One test, because importing vLLM takes longer than all the cases."""
    flash_attn = pytest.importorskip("vllm.vllm_flash_attn")
    if not flash_attn.is_fa_version_supported(3):
        pytest.skip("FlashAttention-3 does not run on this card")
    too_large = []
    for name, case in CASES.items():
        inputs = build(case, target.device)
        rows = sum(inputs.rows)
        exact = reference.attention(**inputs.tensors)[0][:rows]
        ours, theirs = (
            float((out[:rows].double() - exact).norm() / exact.norm())
            for out in (inputs.attend(target.family)[0], attend_with_fa3(flash_attn, inputs))
        )
        line = f"{name}: {ours:.4f} against FA3's {theirs:.4f}"
        print(line)
        assert theirs < 0.5, f"the peer did not compute this problem; {line}"
        if not ours <= max(1.1 * theirs, ONE_ROUNDING):
            too_large.append(line)
    assert not too_large, "; ".join(too_large)
