"""The kernel behind `merge_states` and `merge_into` on a GPU."""

import math

import pytest
import torch

from attn_backend import merge_states
from attn_backend.kernels import merge_states as merges
from tests.cards import CARDS
from tests.targets import TRITON, interpreted, on

pytest.importorskip("triton")

from attn_backend.kernels.triton.launch import compile_for
from attn_backend.kernels.triton.merge_states import merge_pair_source

on_triton = on([TRITON, interpreted("sm_90")])


@pytest.fixture
def fused(target, monkeypatch):
    monkeypatch.setattr(merges, "merge_parts", lambda *_: pytest.fail("not fused"))
    if target.interpreted_as:
        monkeypatch.setattr(merges, "_runs_triton", lambda device: True)


def draw_parts(shape, dtype, device):
    """The first three tokens lack keys in one part, in the other and in both."""
    torch.manual_seed(0)
    outs = torch.randn(2, *shape, device=device).to(dtype)
    lses = 1000 + 3 * torch.randn(2, *shape[:-1], device=device)  # exp(1000) overflows.
    for part, token in ((0, 0), (1, 1), (0, 2), (1, 2)):
        outs[part, ..., token, :, :] = math.nan
        lses[part, ..., token, :] = -math.inf
    return outs, lses.mT.contiguous()


def merged_exactly(outs, lses):
    weights = lses.double().softmax(0).mT[..., None]
    out = (weights * outs.double()).nansum(0)
    return out.to(outs.dtype), lses.double().logsumexp(0).float()


@on_triton
@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((7, 3, 128), torch.bfloat16),
        ((2, 5, 3, 512), torch.float16),
        ((3, 11, 2, 37), torch.float32),
    ],
    ids=str,
)
def test_two_parts_merge_as_in_float64(target, shape, dtype):
    outs, lses = draw_parts(shape, dtype, target.device)
    torch.testing.assert_close(merge_states(list(outs), list(lses)), merged_exactly(outs, lses))


@on_triton
@pytest.mark.usefixtures("fused")
def test_merging_into_a_slice_leaves_its_neighbours(target):
    outs, lses = draw_parts((12, 3, 64), torch.bfloat16, target.device)
    rows = slice(1, 9)
    expected = outs[0].clone(), lses[0].clone()
    expected[0][rows], expected[1][:, rows] = merged_exactly(outs[:, rows], lses[..., rows])
    by_token = lses[1, :, rows].T.contiguous().T
    merges.merge_into(outs[0, rows], lses[0, :, rows], outs[1, rows], by_token)
    torch.testing.assert_close((outs[0], lses[0]), expected, equal_nan=True)


@on_triton
@pytest.mark.usefixtures("fused")
def test_no_rows_merge_to_no_rows(target):
    out, lse = (torch.empty(shape, device=target.device) for shape in ((0, 2, 64), (2, 0)))
    assert [x.shape for x in merge_states([out, out], [lse, lse])] == [out.shape, lse.shape]


def test_parts_that_need_gradients_stay_with_autograd(monkeypatch):
    monkeypatch.setattr(merges, "_runs_triton", lambda device: True)
    outs, lses = torch.ones(2, 3, 1, 8), torch.zeros(2, 1, 3, requires_grad=True)
    assert merge_states(list(outs), list(lses))[0].requires_grad


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=() if arch in ("sm_90", "gfx942") else pytest.mark.exhaustive)
        for arch in ("sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950")
    ],
)
def test_the_kernel_compiles(arch):
    card = CARDS[arch]
    for variant in ((torch.bfloat16, 128, True), (torch.float32, 37, False)):
        assert compile_for(merge_pair_source(*variant), card).metadata.shared <= card.shared_bytes
