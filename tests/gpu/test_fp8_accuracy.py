"""What FP8 loses, by the size of the logits and beside FlashAttention-3 as vLLM ships it.

With `-s` the tests print their figures.
"""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from attn_backend import reference
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from attn_backend.verify.inputs import build
from attn_backend.verify.verdict import faults
from tests.targets import TUNED, on, on_tuned_families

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
    "decode, prefill kernel": replace(DECODE, bounded=False),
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


def import_fa3():
    try:
        flash_attn = import_module("vllm.vllm_flash_attn")
    except ImportError:
        return None
    return flash_attn if flash_attn.is_fa_version_supported(3) else None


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
    if (flash_attn := import_fa3()) is None:
        pytest.skip("it needs vLLM's FlashAttention-3, and a card that it runs on")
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


def by_logit_size(target, flash_attn, prefill, decode):
    """Lines of a table. The operands stay the same, and q's descale sets the logits' size."""
    columns = {"prefill": (prefill, False), "decode": (decode, False)}
    if flash_attn is not None:
        columns |= {"FA3 prefill": (prefill, True), "FA3 decode": (decode, True)}
    yield f"| Logits' deviation | {' | '.join(columns)} |"
    for deviation in (1, 3, 10, 30, 100, 300, 1000):
        cells = []
        for case, peer in columns.values():
            inputs = build(case, target.device)
            ones = torch.ones(len(case.lengths), case.kv_heads, device=target.device)
            inputs.tensors.update(q_descale=ones * deviation, k_descale=ones, v_descale=ones)
            if peer:
                out = attend_with_fa3(flash_attn, inputs)
            else:
                out, lse = inputs.attend(target.family)
                if found := faults(inputs, out, lse, target.family):
                    yield f"OVER THE LIMIT at {deviation}: {found}"
            exact = reference.attention(**inputs.tensors)[0]
            errors = (out.double() - exact).norm(dim=-1) / exact.norm(dim=-1)
            cells.append(f"{errors.square().mean().sqrt():.4f} / {errors.max():.4f}")
        yield f"| {deviation} | {' | '.join(cells)} |"


@on([target for target in TUNED if target.family == "hopper"])
@pytest.mark.timeout(180, method="thread")
def test_fp8_error_stays_within_its_limit_as_the_logits_grow(target):
    """Each cell is the rows' relative error: its root mean square, and the worst row's."""
    prefill = replace(BASE, lengths=((512, 4096),), head_size=128)
    decode = replace(prefill, lengths=((1, 4096),) * 64)
    lines = list(by_logit_size(target, import_fa3(), prefill, decode))
    print(
        "\nHeads of 128, 4,096 keys; 16,384 rows of prefill and 2,048 of decode", *lines, sep="\n"
    )
    assert not [line for line in lines if line.startswith("OVER")]
