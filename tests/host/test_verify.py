"""The judges themselves: the reference agrees with PyTorch, and the verdict catches faults."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_backend import reference
from attn_backend.spec import FP8
from attn_backend.verify.case import Case, Logits
from attn_backend.verify.inputs import build
from attn_backend.verify.verdict import faults
from tests.fp8_cores import fp8_core_products


@pytest.mark.parametrize("block_elements", [1 << 25, 1000], ids=["one_block", "many_blocks"])
def test_the_reference_agrees_with_sdpa(monkeypatch, block_elements):
    monkeypatch.setattr(reference, "_BLOCK_ELEMENTS", block_elements)
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, *shape, 8).double() for shape in ((20, 6), (50, 2), (50, 2)))
    slopes = torch.rand(6).double()
    distance = torch.arange(50) - torch.arange(30, 50)[:, None]
    bias = -slopes[:, None, None] * distance.abs()
    bias = bias.masked_fill((distance < -9) | (distance > 3), -torch.inf)
    expected = scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), attn_mask=bias, scale=0.3, enable_gqa=True
    )
    out, _ = reference.attention(
        q, k, v, softmax_scale=0.3, window_size=(9, 3), alibi_slopes=slopes
    )
    torch.testing.assert_close(out, expected.transpose(1, 2))


CASE = Case(
    lengths=((1, 900), (30, 200), (2, 0)),
    window=(127, 0),
    sinks=torch.float32,
    descales="head",
    softcap=2.0,
    bounded=False,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    "mistake",
    [
        {"sinks": None},
        {"window_size": (126, 0)},
        {"softcap": 0.0},
        {"softmax_scale": 0.14},
        {"v_descale": None},
    ],
    ids=lambda mistake: "-".join(mistake),
)
def test_a_wrong_setting_is_caught(dtype, mistake):
    inputs = build(replace(CASE, q_dtype=dtype, lse=False), "cpu")
    assert faults(inputs, *inputs.attend("torch")) == []
    assert faults(inputs, *replace(inputs, tensors=inputs.tensors | mistake).attend("torch"))


def test_faults_say_where_they_are():
    inputs = build(CASE, "cpu")
    out, lse = inputs.attend("torch")
    out[5:8, 3] *= 1.2
    out[31, 0, 0] = 1e-6
    out[-1] = 0
    lse[7, 0] = torch.nan
    in_output, in_lse, in_spare_rows = faults(inputs, out, lse)
    assert "request 1 (30q 200k) rows 4-6 heads 3; request 2 (2q 0k) rows 0 heads 0" in in_output
    assert "request 0 (1q 900k) rows 0 heads 7" in in_lse
    assert "belong to no request" in in_spare_rows


def test_a_small_error_in_every_row_is_caught():
    inputs = build(CASE, "cpu")
    out, lse = inputs.attend("torch")
    (fault,) = faults(inputs, out * 1.016, lse)
    assert "over the limit" in fault


PROMPT = Case(lengths=((48, 300),), layout="padded", causal=False, q_dtype=FP8, kv_heads=1)


def attend_plainly(inputs, multiply=lambda q, k: q @ k.mT, round_weights=lambda x: x):
    """For a case like `PROMPT`."""
    q, k, v = (inputs.tensors[name].double().transpose(1, 2) for name in "qkv")
    logits = multiply(q, k) / q.shape[-1] ** 0.5
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    out = round_weights(weights) @ v / weights.sum(-1, keepdim=True)
    return out.transpose(1, 2).to(inputs.out.dtype), logits.logsumexp(-1).float()


@pytest.mark.parametrize("kernel", ["triton", "hopper"])
@pytest.mark.parametrize(
    "fault",
    [
        {"round_weights": lambda x: x.to(FP8).double()},
        {"round_weights": lambda x: x * 1.02},
        {"multiply": lambda q, k: q @ k.mT * 1.015},
    ],
    ids=["weights_in_fp8", "output_2_percent_high", "scale_1.5_percent_high"],
)
def test_an_fp8_fault_that_a_fixed_limit_of_4_percent_passes_is_caught(kernel, fault):
    inputs = build(PROMPT, "cpu")
    assert faults(inputs, *attend_plainly(inputs), kernel) == []
    out, _ = attend_plainly(inputs, **fault)
    exact, _ = reference.attention(**inputs.tensors)
    errors = (out - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.square().mean().sqrt() < 0.04 and errors.max() < 3 * 0.04
    assert faults(inputs, out, None, kernel)


@pytest.mark.parametrize("head_size", [64, 256])
@pytest.mark.parametrize("logits", get_args(Logits))
def test_the_limit_for_fp8_tensor_cores_holds_even_if_they_keep_a_bit_less(head_size, logits):
    inputs = build(replace(PROMPT, head_size=head_size, logits=logits, group_size=1), "cpu")
    results = attend_plainly(inputs, lambda q, k: fp8_core_products(q, k, bits=13))
    assert faults(inputs, *results, "hopper") == []


def test_only_a_call_that_can_use_fp8_tensor_cores_may_lose_what_they_do():
    prompt = replace(PROMPT, logits="rising", head_size=256, group_size=1)
    decode = replace(prompt, lengths=((16, 300),) * 3)
    for case, kernel, excused in (
        (prompt, "hopper", True),
        (prompt, "ampere", False),
        (decode, "hopper", False),
    ):
        inputs = build(case, "cpu")
        out, _ = attend_plainly(inputs, fp8_core_products)
        assert (faults(inputs, out, None, kernel) == []) == excused


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("logits", ["sharp", "large", "huge"])
def test_large_logits_excuse_no_fault(dtype, logits):
    inputs = build(replace(PROMPT, q_dtype=dtype, logits=logits), "cpu")
    out, lse = inputs.attend("torch")
    assert faults(inputs, out, lse, "hopper") == []
    assert faults(inputs, out * 1.03, lse, "hopper")
