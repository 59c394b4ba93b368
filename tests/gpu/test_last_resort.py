"""The `torch` family runs on a GPU too, for cards that have no other."""

import pytest
import torch

from attn_backend import write_cache
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from attn_backend.verify.inputs import build
from tests.targets import assert_right

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LENGTHS = ((1, 300), (40, 90))


@pytest.mark.parametrize(
    "case",
    [
        Case(lengths=LENGTHS, head_size=100, layout="packed", sinks=torch.float32),
        Case(lengths=LENGTHS, head_size=512, layout="padded", alibi="head"),
        Case(lengths=LENGTHS, q_dtype=FP8, page_size=5, descales="request", scale="request"),
    ],
    ids=["head_100", "head_512_alibi", "fp8_page_5"],
)
def test_a_rare_shape_is_served(case):
    inputs = build(case, DEVICE)
    assert_right(inputs, *inputs.attend("torch"))


def test_a_rare_cache_is_written():
    tokens = torch.full((2, 1, 20), 304.0, device=DEVICE)
    k, v = torch.zeros(2, 1, 3, 1, 20, device=DEVICE).to(FP8)
    write_cache(tokens, -tokens, k, v, torch.tensor([2, -1], device=DEVICE), kernel="torch")
    assert k.float()[0, :, 0, 7].tolist() == [0, 0, 320]
    assert v.float()[0, :, 0, 7].tolist() == [0, 0, -320]
