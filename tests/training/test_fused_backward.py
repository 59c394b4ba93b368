"""The Triton backward pass: interpreted, compiled for absent cards, and on a GPU."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

from attn_backend import Problem, attention, autograd
from attn_backend.kernels.pytorch.backward import backward as torch_backward
from attn_backend.kernels.selection import select_backward
from attn_backend.kernels.triton.backward import run
from tests import triton_interpreter
from tests.cards import CARDS
from tests.training.oracle import CASES, GradientCase, assert_near


def problem(head_size, dtype=torch.bfloat16, **fields):
    sizes = {"head_size": head_size, "value_size": head_size}
    dtypes = {"q_dtype": dtype, "kv_dtype": dtype, "out_dtype": dtype}
    return Problem(q_heads=8, kv_heads=2, **sizes, **dtypes, **fields)


@pytest.fixture
def interpreted(monkeypatch):
    """The forward pass stays with the torch family, which is quicker here."""
    triton_interpreter.install(monkeypatch, CARDS["sm_90"])
    monkeypatch.setattr(run, "describe", lambda device: CARDS["sm_90"])
    monkeypatch.setattr(autograd, "select_backward", lambda *problem: run.backward)
    return partial(attention, kernel="torch")


_ON_REQUEST = ("full", "causal", "two-sided", "long-bfloat16")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.exhaustive if n in _ON_REQUEST else ()) for n in CASES],
)
def test_interpreted_gradients_match_the_reference(interpreted, name):
    case = CASES[name]
    if case.dtype == torch.float32:  # Its tiles are small, and so slow to interpret.
        case = replace(case, dtype=torch.float16)
    case.check(attend=interpreted)


def test_interpreted_float32_gradients_match_closely(interpreted):
    lengths = ((35, 35), (0, 5), (9, 0), (20, 7))
    options = {"window_size": (20, 2), "softcap": 2.0}
    GradientCase(lengths, heads=(2, 1), sinks=True, options=options).check(attend=interpreted)


def test_interpreted_rows_before_the_first_request_get_no_gradient(interpreted):
    q, k, v = (torch.randn(300, 1, 16).half().requires_grad_() for _ in range(3))
    edges = torch.tensor([260, 300], dtype=torch.int32)
    packed = interpreted(q, k, v, cu_seqlens_q=edges, cu_seqlens_k=edges)
    alone = interpreted(q[None, 260:], k[None, 260:], v[None, 260:])
    for got, wanted in zip(
        *(torch.autograd.grad(x.sum(), (q, k, v)) for x in (packed, alone)), strict=True
    ):
        assert_near(got, wanted, 1e-3, "a gradient")


def test_a_gpu_gets_the_fused_pass_or_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        assert select_backward(CARDS["sm_80"], problem(128), None) is run.backward
        assert select_backward(CARDS["gfx942"], problem(96), None) is run.backward
        assert select_backward(CARDS["sm_90"], problem(128), "torch") is torch_backward
        assert not caplog.text
        assert select_backward(CARDS["sm_90"], problem(512), None) is torch_backward
    assert "heads of at most 256" in caplog.text


@pytest.mark.gpu(family="triton")
@pytest.mark.parametrize(
    "case",
    [
        replace(CASES["long-bfloat16"], lengths=((300, 700), (0, 5), (513, 513)), sizes=(128, 128)),
        replace(CASES["window"], padded=True, sizes=(64, 64), dtype=torch.bfloat16),
    ],
    ids=["packed-128", "padded-window-64"],
)
def test_gradients_on_a_gpu_match_the_reference(case):
    case.check("cuda", partial(attention, kernel="triton"))
