import math

import pytest
import torch

from attn_backend import attention, merge_states, reference


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_merged_parts_equal_the_whole(packed):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 5, 4, 16), torch.randn(2, 60, 2, 16), torch.randn(2, 60, 2, 8)
    sinks = torch.randn(4) + 3
    parts = [
        attention(q, k[:, keys], v[:, keys], sinks=part_sinks, return_lse=True)
        for keys, part_sinks in ((slice(7), None), (slice(7, 7), None), (slice(7, 60), sinks))
    ]
    whole = reference.attention(q, k, v, sinks=sinks)
    if packed:
        whole, *parts = [(out[1], lse[1]) for out, lse in (whole, *parts)]
    merged = merge_states(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, tuple(x.float() for x in whole))


def test_parts_without_keys_count_for_nothing():
    junk, nothing = torch.full((1, 1, 64), math.nan), torch.full((1, 1), -math.inf)
    out, lse = merge_states([junk, junk], [nothing, nothing])
    assert out.equal(torch.zeros(1, 1, 64))
    assert lse.item() == -math.inf

    other = torch.arange(64.0).view(1, 1, 64)
    out, lse = merge_states([junk, other], [nothing, torch.full((1, 1), 2.5)])
    assert out.equal(other)
    assert lse.item() == 2.5


def test_large_lses_merge_in_the_inputs_dtype():
    outs = [torch.full((1, 1, 4), value, dtype=torch.float16) for value in (60_000, 20_000)]
    out, lse = merge_states(outs, [torch.full((1, 1), 1000.0)] * 2)
    assert (out.dtype, out.flatten().tolist()) == (torch.float16, [40_000] * 4)
    assert lse.item() == pytest.approx(1000 + math.log(2))


OUT, LSE = torch.ones(3, 2, 4), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least 1"),
        (OUT[None].repeat(2, 1, 1, 1), LSE[None].repeat(2, 1, 1), "outs must be a list"),
        (OUT, LSE, "outs must be a list"),
        ([OUT, OUT], LSE[None].repeat(2, 1, 1), "lses must be a list"),
        (iter([OUT]), [LSE], "outs must be a list"),
        ([OUT], None, "lses must be a list"),
        ([OUT, OUT], [LSE], "same number of parts"),
        ([OUT, OUT.half()], [LSE, LSE], r"outs\[1\] is torch.float16"),
        ([OUT, OUT[:2]], [LSE, LSE], r"outs\[1\] has shape"),
        ([OUT, OUT], [LSE, LSE.T], r"lses\[1\] has shape"),
        ([OUT], [LSE.half()], r"lses\[0\] is torch.float16"),
    ],
)
def test_mismatched_parts_are_refused_by_name(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge_states(outs, lses)


def test_a_stack_of_padded_parts_is_no_single_part_and_so_merges():
    outs, lses = torch.randn(2, 2, 3, 2, 4), torch.randn(2, 2, 2, 3)
    torch.testing.assert_close(merge_states(outs, lses), merge_states(outs.unbind(), lses.unbind()))
