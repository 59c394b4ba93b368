"""Inputs at the edges of the number formats: bad queries, huge logits, and tiny weights."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from attn_backend import attention
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.targets import CUDA_FAMILIES, TARGETS, assert_same_bits, interpreted, on

pytestmark = on([*TARGETS, interpreted("sm_90", step_keys=1024, on_request=True)])

D, PAGE = 64, 64
BF16, FP16 = torch.bfloat16, torch.float16
DTYPES = {  # of q, and of k and v
    "bf16": (BF16, BF16),
    "fp16": (FP16, FP16),
    "bf16_on_fp8": (BF16, FP8),
    "fp16_on_fp8": (FP16, FP8),
    "fp8": (FP8, FP8),
}
# Query heads, and rows of q. Unused rows rule out the kernel that only decodes.
SHAPES = {"decode": (1, 1), "decode_in_prefill_kernel": (1, 40), "prefill": (64, 40)}


@pytest.fixture(params=SHAPES)
def shape(request, target):
    if target.interpreted_as and request.param == "decode_in_prefill_kernel":
        pytest.skip("the prefill shape runs the same kernel, and the interpreter is slow")
    return request.param


def with_dtypes(*names):
    return pytest.mark.parametrize("dtypes", [DTYPES[name] for name in names], ids=names)


def attend(target, shape, dtypes, q, k, v, **options):
    """One query, whose columns all hold `q`. k and v have one number for each key, likewise.

    Gives the output [heads, D] and the LSE [heads], in float64 on the CPU.
    """
    heads, rows = SHAPES[shape]
    q_dtype, kv_dtype = map(target.dtype, dtypes)
    pages = -(-len(k) // PAGE)

    def cache(numbers):
        paged = pad(numbers, (0, -len(numbers) % PAGE), value=math.nan).view(pages, PAGE, 1, 1)
        return paged.repeat(1, 1, 1, D).to(target.device).to(kv_dtype)

    if "sinks" in options:
        options["sinks"] = target.floats([options["sinks"]] * heads)
    out, lse = attention(
        target.floats(q).repeat(rows, heads, D).to(q_dtype),
        cache(k),
        cache(v),
        cu_seqlens_q=target.ints([0, 1]),
        block_table=target.ints([list(range(pages))]),
        seqused_k=target.ints([len(k)]),
        kernel=target.family,
        return_lse=True,
        **options,
    )
    return out[0].double().cpu(), lse[:, 0].double().cpu()


def assert_all_near(actual, expected, tolerance, what):
    __tracebackhide__ = True
    wrong = ~((actual - expected).abs() <= tolerance)
    assert not wrong.any(), f"{actual[wrong][0]:.7g} for {expected:.7g}: {what}"


def assert_only_the_bad_query_changes(target, case):
    """Token 1 of the first request gets one bad element, in its first head."""
    inputs = target.build(case)
    q, owned = inputs.tensors["q"], sum(inputs.rows)
    others = torch.ones(owned, q.shape[1], dtype=torch.bool, device=target.device)
    others[1, 0] = False

    def results():
        out, lse = inputs.attend(target.family)
        return out[:owned][others], lse.T[:owned][others]

    clean = results()
    for bad in (math.nan,) if q.dtype == FP8 else (math.inf, -math.inf, math.nan):
        q[1, 0, :1] = target.floats([bad]).to(q.dtype)
        for name, got, wanted in zip(("output", "LSE"), results(), clean, strict=True):
            assert_same_bits(got, wanted, f"the {name} of the rows beside a query with {bad}")


@with_dtypes(*DTYPES)
@pytest.mark.parametrize("keys", [64, 1100])
def test_a_bad_query_changes_no_bit_of_the_others(target, shape, dtypes, keys):
    queries = 40 if shape == "prefill" else 2
    case = Case(lengths=((queries, keys), (1, 90)), kv_heads=1, head_size=128)
    case = replace(case, q_dtype=dtypes[0], kv_dtype=dtypes[1], bounded=shape == "decode")
    assert_only_the_bad_query_changes(target, case)


@with_dtypes("bf16", "bf16_on_fp8")
def test_a_bad_query_changes_no_bit_of_the_others_on_a_latent_cache(target, dtypes):
    if target.family not in ("hopper", "triton", "torch"):
        pytest.skip("the family does not take heads of 576")
    case = Case(lengths=((2, 300), (1, 90)), head_size=576, value_size=512, latent=True)
    case = replace(case, q_dtype=dtypes[0], kv_dtype=dtypes[1], kv_heads=1, group_size=16)
    assert_only_the_bad_query_changes(target, replace(case, page_size=64))


class Huge:
    """Attends with q's columns at `size`, and each key's at `size` times a power of two.

    FP8 holds 128 in the place of `size`, and its descale holds the rest.
    """

    def __init__(self, target, shape, dtypes, size):
        self.call = (target, shape, dtypes)
        self.stored, self.descales, self.logit = [], {}, D**0.5
        for name, dtype in zip(("q_descale", "k_descale"), dtypes, strict=True):
            if dtype == FP8:
                self.descales[name] = target.floats(size / 128)
            self.stored.append(128.0 if dtype == FP8 else size)
            self.logit *= (
                size if dtype == FP8 else torch.tensor(size).to(target.dtype(dtype)).item()
            )

    def check(self, k, v, out, lse, **options):
        __tracebackhide__ = True
        q, key = self.stored
        got, got_lse = attend(*self.call, q, k * key, v, **self.descales, **options)
        what = f"logits of {self.logit:.3g} times {k.unique().tolist()}, {len(k)} keys, {options}"
        assert_all_near(got, out, 2**-6, f"the output, at {what}")
        assert_all_near(got_lse, lse, 1e-5 * abs(lse) + 0.02, f"the LSE, at {what}")


def huge(target, shape, dtypes):
    """Logits of 8e4, 7e9 and 2e10, and of 8e32 where the dtypes reach that."""
    sizes = [100.0, 30_000.0, 50_000.0]
    if FP16 not in map(target.dtype, dtypes):
        sizes.append(1e16)
    return [Huge(target, shape, dtypes, size) for size in sizes[bool(target.interpreted_as) * 2 :]]


BOTH_SIGNS = pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])


@with_dtypes(*DTYPES)
@BOTH_SIGNS
def test_equal_huge_logits_weigh_the_same(target, shape, dtypes, sign):
    for call in huge(target, shape, dtypes):
        for keys, splits in ((2, 0), (2200, 1), (2200, 5)):
            k, v = torch.full((keys,), float(sign)), torch.tensor([1.0, 3.0])
            v = v.repeat_interleave(keys // 2)
            call.check(k, v, 2, sign * call.logit + math.log(keys), num_splits=splits)


@with_dtypes("bf16", "fp16", "fp8")
@BOTH_SIGNS
def test_logits_of_every_octave_weigh_the_same(target, shape, dtypes, sign):
    """Any constant that a kernel adds to its maximum is rounded badly in some octave."""
    k, v = torch.full((2,), float(sign)), torch.tensor([1.0, 3.0])
    for exponent in range(16, 36):
        logit = 1.2345 * 2.0**exponent
        out, lse = attend(target, shape, dtypes, 1.0, k, v, softmax_scale=logit / D)
        assert_all_near(out, 2, 2**-6, f"the output, at logits of {sign * logit:.3g}")
        assert_all_near(lse, sign * logit + math.log(2), 1e-6 * logit, "the LSE")


def two_winners(sign, keys, first, second):
    """Two keys, whose values are 1 and 3, have a far larger logit than the rest."""
    winner, loser = (1.0, 0.5) if sign > 0 else (-0.5, -1.0)
    k, v = torch.full((keys,), loser), torch.full((keys,), 64.0)
    k[[first, second]], v[first], v[second] = winner, 1, 3
    return k, v, winner


@with_dtypes("bf16", "fp16", "fp8")
@BOTH_SIGNS
def test_the_largest_huge_logits_take_all_the_weight(target, shape, dtypes, sign):
    for call in huge(target, shape, dtypes):
        for places, splits in (((0, 2199), 1), ((1111, 1500), 1), ((37, 2100), 5)):
            k, v, winner = two_winners(sign, 2200, *places)
            call.check(k, v, 2, winner * call.logit + math.log(2), num_splits=splits)


@with_dtypes("bf16", "fp8")
@BOTH_SIGNS
def test_a_huge_logit_outside_the_window_counts_for_nothing(target, shape, dtypes, sign):
    k, v, winner = two_winners(sign, 300, 172, 290)
    k[:172] = 1
    for call in huge(target, shape, dtypes):
        call.check(k, v, 2, winner * call.logit + math.log(2), window_size=(127, 0))


@with_dtypes("bf16")
@BOTH_SIGNS
@pytest.mark.parametrize("splits", [1, 5])
def test_a_sink_beside_huge_logits_takes_all_the_weight_or_none(
    target, shape, dtypes, sign, splits
):
    k, v, winner = two_winners(sign, 2200, 37, 2100)
    for call in huge(target, shape, dtypes):
        top = winner * call.logit
        for sink in (0.0, top * 0.9, top * 1.1):
            out, lse = (0, sink) if sink > top else (2, top + math.log(2))
            call.check(k, v, out, lse, sinks=sink, num_splits=splits)


@with_dtypes("bf16")
@BOTH_SIGNS
def test_a_softcap_levels_huge_logits(target, shape, dtypes, sign):
    k, v = sign * torch.tensor([1.0, 0.5]).repeat(150), torch.tensor([1.0, 3.0]).repeat(150)
    for call in huge(target, shape, dtypes):
        call.check(k, v, 2, sign * 30 + math.log(300), softcap=30.0)


@with_dtypes("fp16", "fp16_on_fp8", "bf16_on_fp8", "fp8")
@pytest.mark.parametrize("place", [0, 16_001, 32_767], ids=["first", "middle", "last"])
def test_small_weights_count_behind_a_dominant_key(target, shape, dtypes, place):
    """The dominant key's value is 0, so the output is the others' share: 8.2e-4 at 17.5."""
    k, v = torch.zeros(32_768), torch.ones(32_768)
    k[place], v[place] = 1, 0
    out_dtype = BF16 if dtypes[0] == FP8 else target.dtype(dtypes[0])
    runs = ((17.5, 1), (14.0, 1), (20.0, 1), (17.5, 0))
    for logit, splits in runs[: 1 if target.interpreted_as else None]:
        exact = 1 / (1 + math.exp(logit) / (len(k) - 1))
        with sdpa_kernel(SDPBackend.MATH):  # The others round the weights as they come.
            columns = (x.view(1, 1, -1, 1).to(out_dtype) for x in (torch.ones(1), k, v))
            sdpa = scaled_dot_product_attention(*columns, scale=logit).item()
        # SDPA's one rounding can be lucky, so it counts as no less than the format's.
        formats = torch.finfo(out_dtype)
        limit = 2 * max(abs(sdpa - exact), max(exact, formats.tiny) * formats.eps / 2)
        if place and target.family in CUDA_FAMILIES:
            # They visit keys last to first. A float16 weight that they meet after the dominant
            # key is rounded to a multiple of 2^-30 of its weight, at worst.
            limit += place * 2**-31
        out, _ = attend(
            target, shape, dtypes, 1.0, k, v, softmax_scale=logit / D, num_splits=splits
        )
        assert_all_near(out, exact, limit, f"a logit of {logit}, num_splits={splits}")
