"""`ATTN_BACKEND_DEBUG=1` refuses the bad values that a kernel would otherwise trust."""

from dataclasses import replace

import pytest
import torch

from attn_backend import write_cache
from attn_backend.kernels.debug import DEBUG_VARIABLE
from attn_backend.verify.case import Case
from tests.targets import TRITON, TUNED, emulated, on

pytestmark = on([*TUNED, TRITON, emulated("hopper", "sm_90")])

CASE = Case(lengths=((1, 40), (1, 9)), scale="request", window=(127, 0), bounded=True)


@pytest.fixture(autouse=True)
def _debug(monkeypatch):
    monkeypatch.setenv(DEBUG_VARIABLE, "1")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("block_table", 99, "names a page outside"),
        ("seqused_k", 9999, r"seqused_k\[0\] is 9999"),
        ("cu_seqlens_q", -1, "running sum"),
        ("softmax_scale", 0, "must be positive"),
    ],
)
def test_a_bad_value_is_named_and_nothing_is_written(target, name, value, message):
    inputs = target.build(replace(CASE, poison=7.0))
    inputs.tensors[name].view(-1)[0] = value
    with pytest.raises(ValueError, match=message):
        inputs.attend(target.family)
    assert (inputs.out == 7).all()


def test_a_slot_past_the_cache_is_named(target):
    cache = torch.zeros(2, 16, 1, 64, dtype=target.half, device=target.device)
    slots = torch.tensor([32], device=target.device)
    with pytest.raises(ValueError, match="slots holds 32"):
        write_cache(cache[0], cache[0], cache, cache, slots, kernel=target.family)


def test_good_values_pass(target):
    target.check(CASE)
