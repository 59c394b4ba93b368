"""Inputs with answers known in closed form, each aimed at a kind of fault that kernels have had.

"Flat" means q = k = 0, so that all visible keys weigh the same.
"""

import math
from dataclasses import replace

import pytest
import torch

from attn_backend import attention, write_cache
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.targets import TARGETS, assert_right, assert_same_bits, interpreted, on

pytestmark = on([*TARGETS, interpreted("sm_80", step_keys=1024)])

D = 64
BF16 = torch.bfloat16
WINDOW = {"window_size": (127, 0)}


class Route:
    """Sends one request's single query through a chosen path of a tuned family.

    Unused rows of q rule out the decode kernel, and 64 copies of the head fill a prefill tile.
    """

    def __init__(self, target, name):
        self.target = target
        self.heads = 64 if name == "prefill" else 1
        self.rows = 1 if name == "decode" else 40

    def full(self, keys, value):
        return torch.full((keys, D), float(value), device=self.target.device)

    def attend(self, k, v, *, q=0.0, dtype=BF16, layout="paged", page_size=16, **options):
        """q is the query's first column, and k and v are [keys, D]. Gives [heads, D], [heads]."""
        target, keys = self.target, len(k)
        queries = torch.zeros(self.rows, self.heads, D, device=target.device)
        queries[..., 0] = q
        if layout == "paged":
            pages = -(-keys // page_size)
            k, v = (torch.cat([x, self.full(pages * page_size - keys, math.nan)]) for x in (k, v))
            k, v = (x.view(pages, page_size, 1, D) for x in (k, v))
            table = target.ints([list(range(pages))])
            options = {"block_table": table, "seqused_k": target.ints([keys]), **options}
        elif layout == "packed":
            k, v = k[:, None], v[:, None]
            options["cu_seqlens_k"] = target.ints([0, keys])
        else:
            queries, k, v = queries[None], k[None, :, None], v[None, :, None]
            options["seqused_q"] = target.ints([1])
        if layout != "padded":
            options["cu_seqlens_q"] = target.ints([0, 1])
        tensors = (x.to(target.dtype(dtype)) for x in (queries, k, v))
        out, lse = attention(*tensors, kernel=target.family, return_lse=True, **options)
        return out.flatten(0, -3)[0], lse[..., 0].flatten()


@pytest.fixture(params=["decode", "decode_in_prefill_kernel", "prefill"])
def route(request, target):
    if target.interpreted_as and request.param == "decode_in_prefill_kernel":
        pytest.skip("the prefill route runs the same kernel, and the interpreter is slow")
    return Route(target, request.param)


def assert_near(actual, expected, tolerance=2**-7):
    """The default is one step of bfloat16."""
    __tracebackhide__ = True
    actual = actual.double().cpu()
    expected = torch.as_tensor(expected, dtype=torch.float64).expand_as(actual)
    wrong = (~actual.isclose(expected, rtol=tolerance, atol=1e-6)).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        pytest.fail(
            f"{len(wrong)} of {actual.numel()} values wrong, from index {list(first)} "
            f"({actual[first]:.5g} for {expected[first]:.5g}) to {wrong[-1].tolist()}",
            pytrace=False,
        )


@pytest.mark.parametrize("splits", [1, 4, 32])
@pytest.mark.parametrize(("window", "seen"), [((127, 0), 128), ((-1, -1), 4096)])
def test_a_sink_counts_once_however_the_keys_are_split(route, splits, window, seen):
    sinks = route.target.floats([math.log(seen)] * route.heads)
    k, v = route.full(4096, 0), route.full(4096, 1)
    out, lse = route.attend(k, v, sinks=sinks, window_size=window, num_splits=splits)
    assert_near(out, 0.5)
    assert_near(lse, math.log(2 * seen), tolerance=1e-4)


def test_a_sink_of_minus_infinity_is_no_sink(route):
    sinks = route.target.floats([-math.inf] * route.heads)
    out, lse = route.attend(route.full(100, 0), route.full(100, 1), sinks=sinks)
    assert_near(out, 1)
    assert_near(lse, math.log(100), tolerance=1e-4)


def test_a_sink_far_above_the_logits_does_not_overflow(route):
    sinks = route.target.floats([200.0] * route.heads)
    out, lse = route.attend(route.full(100, 0), route.full(100, 1), sinks=sinks)
    assert_near(out, 0)
    assert_near(lse, 200, tolerance=1e-4)


def test_logits_far_below_zero_still_weigh(route):
    out, lse = route.attend(route.full(700, -64), route.full(700, 1), q=128, softmax_scale=1.0)
    assert_near(out, 1)
    assert_near(lse - math.log(700) + 64 * 128 + 1, 1, tolerance=0.01)


def test_a_window_holds_exactly_its_keys(route):
    v = route.full(300, 0)
    v[171, 0] = v[172, 1] = 128
    out, _ = route.attend(route.full(300, 0), v, **WINDOW)
    assert_near(out, [0, 1] + [0] * (D - 2))


def test_expired_pages_are_not_read(route):
    k, v = route.full(1000, 0), route.full(1000, 1)
    k[:872] = v[:872] = math.nan
    table = route.target.ints([[0] * (872 // 16) + list(range(872 // 16, 63))])
    out, _ = route.attend(k, v, block_table=table, **WINDOW)
    assert_near(out, 1)


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
def test_unused_slots_change_no_bit(route, dtype):
    case = Case(lengths=((1, 107),), page_size=256, q_dtype=dtype, kv_heads=1)
    case = replace(case, group_size=route.heads, bounded=route.rows == 1)
    poisoned, zeroed = (
        route.target.build(replace(case, poison=poison)).attend(route.target.family)[0]
        for poison in (math.nan, 0.0)
    )
    assert_same_bits(poisoned[0], zeroed[0], "NaN in unused slots, against zeros there")


def test_offsets_past_32_bits_reach_the_right_pages(route):
    target, page_size, kv_heads = route.target, 256, 2
    cache = torch.empty(65_537, page_size, kv_heads, D, dtype=target.half, device=target.device)
    tokens = torch.ones(2 * page_size, kv_heads, D, dtype=target.half, device=target.device)
    tokens[page_size:] = 3
    slots = torch.arange(65_535 * page_size, 65_537 * page_size, device=target.device)
    write_cache(tokens, tokens, cache, cache, slots, kernel=target.family)
    assert_same_bits(cache[65_535:].flatten(0, 1), tokens, "the last two pages")

    out = attention(
        torch.zeros(route.rows, kv_heads * route.heads, D, dtype=target.half, device=target.device),
        cache,
        cache,
        cu_seqlens_q=target.ints([0, 1]),
        block_table=target.ints([[65_535, 65_536]]),
        seqused_k=target.ints([2 * page_size]),
        kernel=target.family,
    )
    assert_near(out[0], 2)


def test_graph_padding_leaves_live_rows_and_spare_rows_alone(route):
    lengths = ((1, 200), (1, 33)) + ((0, 0),) * 6
    inputs = route.target.build(Case(lengths=lengths, group_size=route.heads, bounded=False))
    out, lse = attention(
        **inputs.tensors,
        max_seqlen_q=route.rows,
        kernel=route.target.family,
        out=inputs.out,
        return_lse=True,
    )
    assert_right(inputs, out, lse)


def test_fp8_sums_do_not_drift(route):
    out, _ = route.attend(route.full(131_072, 0), route.full(131_072, 1), dtype=FP8, num_splits=1)
    assert_near(out, 1, tolerance=0.01)


def test_fp16_sums_do_not_overflow(route):
    out, _ = route.attend(route.full(32_768, 0), route.full(32_768, 100), dtype=torch.float16)
    assert_near(out, 100)


def test_descales_reach_logits_and_output(route):
    k, v = route.full(2, 0), route.full(2, 0)
    k[1], v[1] = 4, 8
    descales = {"k_descale": route.target.floats(0.25), "v_descale": route.target.floats(0.5)}
    out, _ = route.attend(k, v, q=1, dtype=FP8, softmax_scale=1.0, **descales)
    assert_near(out, 2.9242, tolerance=0.01)
    assert [descale.item() for descale in descales.values()] == [0.25, 0.5]


@pytest.mark.parametrize("layout", ["paged", "packed", "padded"])
@pytest.mark.parametrize("as_tensor", [False, True], ids=["float", "tensor"])
def test_the_scale_reaches_output_and_lse(route, layout, as_tensor):
    k, v = route.full(2, 0), route.full(2, 0)
    k[1], v[1] = 16, 1
    for scale, expected in ((1 / 64, 0.5622), (0.13523, 0.8969)):
        given = route.target.floats([scale]) if as_tensor else scale
        out, lse = route.attend(k, v, q=1, layout=layout, softmax_scale=given)
        assert_near(out, expected)
        assert_near(lse, math.log1p(math.exp(16 * scale)), tolerance=0.003)


@pytest.mark.parametrize("group_size", [1, 8, 64])
@pytest.mark.parametrize("max_seqlen_q", [3, None])
def test_a_short_prompt_is_not_taken_for_a_decode(target, group_size, max_seqlen_q):
    v = (
        torch.arange(16, dtype=target.half, device=target.device)
        .view(1, 16, 1, 1)
        .repeat(2, 1, 1, D)
    )
    out = attention(
        torch.zeros(40, group_size, D, dtype=target.half, device=target.device),
        torch.zeros_like(v),
        v,
        cu_seqlens_q=target.ints([0, 1, 4]),
        block_table=target.ints([[0], [1]]),
        seqused_k=target.ints([11, 3]),
        max_seqlen_q=max_seqlen_q,
        causal=True,
        kernel=target.family,
    )
    assert_near(out[:4], torch.tensor([10, 0, 1, 2]).view(4, 1, 1) / 2)
