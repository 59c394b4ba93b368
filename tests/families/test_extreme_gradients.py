"""The backward pass on bad queries, huge logits and tiny weights."""

import math

import pytest
import torch

from attn_backend import attention, merge_states
from attn_backend.autograd import attention_backward
from attn_backend.keywords import Keywords
from tests.targets import TORCH, TRITON, TUNED, assert_same_bits, emulated, interpreted, on
from tests.training.oracle import TOLERANCE, assert_near, differentiable_reference

# On a card, the other CUDA families' forward pass meets Triton's backward pass.
HOPPER = emulated("hopper", "sm_90", on_request=True)
pytestmark = on([TORCH, *TUNED, TRITON, interpreted("sm_90"), HOPPER])

D = 64
BF16, FP16 = torch.bfloat16, torch.float16
HALVES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def normal(target, dtype, tokens, heads=1, times=1.0):
    """[1, tokens, heads, D], the same on every device."""
    if target == HOPPER and dtype == FP16:
        pytest.skip("float16 takes Triton's backward pass, which the emulator does not run")
    return (times * torch.randn(1, tokens, heads, D)).to(target.device, target.dtype(dtype))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def gradients(target, q, k, v, d_out, **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(attention(*leaves, kernel=target.family, **options), leaves, d_out)


def exact_gradients(q, k, v, d_out, **options):
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(
        differentiable_reference(*leaves, **options)[0], leaves, d_out.double()
    )


def assert_gradients_near(got, exact):
    """On sharp logits, the output's rounding to 16 bits is a large part of dq's and dk's error."""
    __tracebackhide__ = True
    for name, gradient, truth, times in zip("qkv", got, exact, (4, 4, 1), strict=True):
        what = f"the gradient of {name}"
        assert_near(gradient, truth, times * max(TOLERANCE[gradient.dtype], 0.008), what)


@HALVES
@pytest.mark.parametrize("size", [30, 10_000])
def test_one_key_gets_all_of_d_out_however_large_its_logit(target, dtype, size):
    q, k = (normal(target, dtype, tokens, 2, size) for tokens in (20, 1))
    v, d_out = (normal(target, dtype, tokens, 2) for tokens in (1, 20))
    d_q, d_k, d_v = gradients(target, q, k, v, d_out)
    assert_near(d_v, d_out.double().sum(1, keepdim=True), TOLERANCE[d_v.dtype], "dv")
    assert max(d_q.abs().max(), d_k.abs().max()) < (1e-3 if size > 30 else 0.5)


@HALVES
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
def test_two_equal_keys_with_huge_logits_get_half_of_d_out_each(target, dtype, sign):
    """Their logits are 2e10 or -5e9, and the 148 other keys' are far lower."""
    q, v, d_out = (normal(target, dtype, tokens) for tokens in (1, 150, 1))
    k = torch.full_like(v, 12_500 if sign > 0 else -50_000)
    k[:, [3, 140]] = 50_000 if sign > 0 else -12_500
    _, _, d_v = gradients(target, q.fill_(50_000), k, v, d_out)
    wanted = torch.zeros_like(d_v, dtype=torch.float64)
    wanted[:, [3, 140]] = d_out.double() / 2
    assert_near(d_v, wanted, 1e-3, "dv")


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (10, {"causal": True}),
        (10_000, {"causal": True}),
        (10, {"window_size": (20, 3), "sinks": [0.0, 250.0]}),
        (10_000, {"sinks": [-1e12, 1e12]}),
        (10_000, {"softcap": 30.0}),
    ],
    ids=["hundreds", "1e8", "window_and_sinks", "huge_sinks", "softcap"],
)
def test_gradients_at_large_logits_match_the_reference(target, size, options):
    """At a size of 10, some rows are renormalised and their neighbours are not."""
    q, k = normal(target, BF16, 140, 2, size), normal(target, BF16, 150, 1, size)
    v, d_out = normal(target, BF16, 150), normal(target, BF16, 140, 2)
    if "sinks" in options:
        options = options | {"sinks": target.floats(options["sinks"])}
    assert_gradients_near(
        gradients(target, q, k, v, d_out, **options), exact_gradients(q, k, v, d_out, **options)
    )


@pytest.mark.parametrize("size", [12, 10_000])
def test_parts_of_the_keys_get_their_share_of_an_lse_that_covers_them_all(target, size):
    """As in ring attention."""
    q, k = normal(target, BF16, 100, 1, size), normal(target, BF16, 90, 1, size)
    v, d_out = normal(target, BF16, 90), normal(target, BF16, 100)
    parts = [(k[:, keys], v[:, keys]) for keys in (slice(50), slice(50, 90))]
    results = [attention(q, *part, kernel=target.family, return_lse=True) for part in parts]
    out, lse = merge_states(*zip(*results, strict=True))
    keywords = Keywords(softmax_scale=D**-0.5, kernel=target.family)
    d_q, d_k, d_v, _ = zip(
        *(attention_backward(d_out, None, out, lse, q, *part, *keywords) for part in parts),
        strict=True,
    )
    got = (sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1))
    assert_gradients_near(got, exact_gradients(q, k, v, d_out))


@HALVES
def test_a_bad_query_changes_no_gradient_that_it_has_no_part_in(target, dtype):
    """Those of the other queries, and of the other KV head's keys and values."""
    q, d_out = normal(target, dtype, 20, 4), normal(target, dtype, 20, 4)
    k, v = normal(target, dtype, 50, 2), normal(target, dtype, 50, 2)
    others = torch.ones(q.shape[:-1], dtype=torch.bool, device=target.device)
    others[0, 1, 0] = False

    def spared():
        d_q, d_k, d_v = gradients(target, q, k, v, d_out, causal=True)
        return d_q[others], d_k[:, :, 1], d_v[:, :, 1]

    clean = spared()
    for bad in (math.inf, math.nan):
        q[0, 1, 0, 0] = bad
        for name, got, wanted in zip("qkv", spared(), clean, strict=True):
            assert_same_bits(got, wanted, f"the gradient of {name}, beside a query with {bad}")


def test_small_weights_reach_the_gradients_in_float16(target):
    """The first key's logit is 17.5 and its value 0. Each other key weighs 2.5e-8."""
    q, k, v, d_out = (normal(target, FP16, tokens).zero_() for tokens in (256, 512, 512, 256))
    q[..., 0], q[..., 2], k[:, 0, :, 0], k[:, 1:, :, 1], v[:, 1:, :, 0] = 1, 1024, 17.5, 1024, 0.25
    d_out[..., 0], d_out[..., 1] = 1, 1024
    got = gradients(target, q, k, v, d_out, softmax_scale=1.0)
    exact = exact_gradients(q, k, v, d_out, softmax_scale=1.0)
    for name, gradient, truth, column in zip("qkv", got, exact, (1, 2, 1), strict=True):
        ratio = gradient[:, 1:, :, column] / truth[:, 1:, :, column]
        assert_near(ratio, torch.ones_like(ratio), 0.005, f"the gradient of {name}, over the truth")
