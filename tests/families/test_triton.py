"""What only the `triton` family serves, on a card and in the interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from attn_backend import attention, write_cache
from attn_backend.spec import FP8, FP8_FNUZ, FP8S
from attn_backend.verify.case import Case
from attn_backend.verify.inputs import build
from tests.families import test_extreme_inputs as extreme
from tests.targets import TRITON, assert_right, assert_same_bits, interpreted, on
from tests.training.oracle import GradientCase

FP16, FP32 = torch.float16, torch.float32
DECODE = Case(lengths=((1, 290), (0, 5), (2, 19)), kv_heads=1, ragged=True, sinks=FP16)
PREFILL = replace(DECODE, lengths=((37, 50), (1, 70)), kv_heads=2, group_size=5)
RARE = {
    "head_72_page_1": replace(DECODE, head_size=72, page_size=1),
    "head_80_page_5": replace(DECODE, head_size=80, page_size=5, strides="side_by_side"),
    "head_96_group_7": replace(PREFILL, head_size=96, group_size=7, layout="packed"),
    "head_100_misaligned": replace(PREFILL, head_size=100, q_dtype=FP16, layout="padded"),
    "head_3_value_1": replace(DECODE, head_size=3, value_size=1),
    "head_576_value_512": replace(DECODE, head_size=576, value_size=512, page_size=64),
    "head_512_prompt": replace(PREFILL, head_size=512, kv_dtype=FP8, descales="head"),
    "head_576_prompt": replace(PREFILL, head_size=576, value_size=512),
    "head_512_decode": replace(DECODE, head_size=512),
    "group_130": replace(DECODE, lengths=((2, 40),), group_size=130),
    "alibi": replace(PREFILL, alibi="request", causal=False, softcap=2.0, window=(20, 3)),
    "float32": replace(DECODE, q_dtype=FP32, head_size=192, value_size=128, logits="sharp"),
    "float32_large_softcap": replace(DECODE, q_dtype=FP32, softcap=1e4, alibi="head"),
    "fnuz": replace(DECODE, q_dtype=FP8_FNUZ, descales="request", scale="request"),
}
ON_AMD = on([TRITON, interpreted("gfx942")])


def every_code(dtype, device):
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype)


@ON_AMD
@pytest.mark.parametrize("name", RARE)
def test_a_rare_problem_matches_the_reference(target, name):
    target.check(RARE[name])


@ON_AMD
def test_keys_that_start_off_a_16_byte_boundary_are_read_in_place(target):
    inputs = build(DECODE, target.device)
    for name in "kv":
        inputs.tensors[name] = torch.nn.functional.pad(inputs.tensors[name], (1, 0))[..., 1:]
    assert_right(inputs, *inputs.attend(target.family))


@on([interpreted("sm_75")])
def test_a_card_without_tensor_cores_multiplies_in_float32(target):
    target.check(replace(DECODE, kv_dtype=FP8, head_size=128, descales="head"))


@on([interpreted("sm_80", step_keys=256)])
def test_the_planner_carries_its_sums_across_groups_of_requests(target):
    lengths = ((1, 700), *((0, 3),) * 130, (1, 600), (1, 9))
    target.check(Case(lengths=lengths, kv_heads=1, scale="request"))


@on([interpreted("sm_80")])
def test_a_row_keeps_its_bits_in_any_batch_and_any_chunk(target):
    case = Case(lengths=((1, 9), (40, 170)), kv_heads=1, window=(99, 0), batch_invariant=True)
    inputs = build(case, target.device)
    out, lse = inputs.attend(target.family)
    assert_right(inputs, out, lse)
    last_row = {
        "q": inputs.tensors["q"][-1:],
        "cu_seqlens_q": target.ints([0, 1]),
        "block_table": inputs.tensors["block_table"][1:],
        "seqused_k": target.ints([170]),
    }
    alone, alone_lse = attention(
        **inputs.tensors | last_row, batch_invariant=True, kernel=target.family, return_lse=True
    )
    assert_same_bits(alone, out[-1:], "the output")
    assert_same_bits(alone_lse, lse[:, -1:], "the LSE")


@on([interpreted("sm_90", step_keys=1024)])
def test_a_sample_of_the_extreme_inputs(target):
    fp16, bf16 = extreme.DTYPES["fp16_on_fp8"], extreme.DTYPES["bf16"]
    extreme.test_small_weights_count_behind_a_dominant_key(target, "decode", fp16, 0)
    extreme.test_equal_huge_logits_weigh_the_same(target, "decode", bf16, -1)
    extreme.test_a_sink_beside_huge_logits_takes_all_the_weight_or_none(
        target, "decode", bf16, 1, 5
    )


@on([TRITON, interpreted("sm_80")])
@pytest.mark.parametrize("dtype", FP8S, ids=str)
def test_every_fp8_code_is_read_exactly(target, dtype):
    """With one key for each head, the output is V."""
    v = every_code(dtype, target.device).view(1, 1, 4, 64)
    zeros = torch.zeros(v.shape, device=target.device).to(dtype)
    out = attention(zeros, zeros, v, kernel=target.family)
    torch.testing.assert_close(out.float(), v.float(), rtol=0, atol=0, equal_nan=True)


@ON_AMD
@pytest.mark.parametrize("dtype", FP8S, ids=str)
def test_a_cache_write_rounds_float32_as_torch_does_and_saturates(target, dtype):
    grid = every_code(dtype, "cpu").float().nan_to_num(0).sort().values
    ties = (grid + grid.roll(1)) / 2
    beside_ties = [ties.nextafter(ties + step) for step in (-1, 1)]
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e-9]).repeat(64)
    tokens = torch.stack([grid, ties, *beside_ties, grid * 3, extremes]).view(3, 2, 256)
    largest = torch.finfo(dtype).max
    expected = tokens.clamp(-largest, largest).to(dtype)

    keys = tokens.to(target.device)
    k, v = (torch.zeros(1, 3, 2, size, device=target.device).to(dtype) for size in (256, 21))
    slots = torch.arange(3, device=target.device)
    write_cache(keys, keys[..., :21], k, v, slots, kernel=target.family)
    assert_same_bits(k[0].cpu(), expected, "keys")
    assert_same_bits(v[0].cpu(), expected[..., :21], "values")


@on([interpreted("sm_75")])
def test_a_t4_takes_gradients_at_large_heads_in_tiles_lower_than_a_step(target):
    lengths, options = ((9, 20), (0, 3), (19, 11)), {"causal": True}
    case = GradientCase(lengths, heads=(2, 1), sizes=(160, 160), dtype=FP16, options=options)
    case.check(attend=partial(attention, kernel=target.family))
