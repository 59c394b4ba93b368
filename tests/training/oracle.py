"""Gradients by autograd through the float64 reference, and how close a kernel's must come."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch

from attn_backend import attention, reference

differentiable_reference = reference.attention.__wrapped__  # Without its torch.no_grad().


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def edges(lengths, device="cpu"):
    return ints([0, *accumulate(lengths)], device)


def assert_near(actual, exact, tolerance, what):
    """The largest error, relative to the largest value."""
    __tracebackhide__ = True
    assert actual.shape == exact.shape, f"{what}: shape {actual.shape} for {exact.shape}"
    if exact.numel():
        error, size = (actual.double() - exact).abs().max(), exact.abs().max().clamp(min=0.1)
        assert error <= tolerance * size, f"{what}: off by {error:.3g} in {size:.3g}"


TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class GradientCase:
    lengths: tuple[tuple[int, int], ...]  # each request's queries and keys
    padded: bool = False
    heads: tuple[int, int] = (4, 2)
    sizes: tuple[int, int] = (16, 16)
    dtype: torch.dtype = torch.float32
    sinks: bool = False
    alibi: bool = False
    request_scales: bool = False
    options: dict = field(default_factory=dict)

    def draw(self, device):
        """Leaves, and the keywords of their call. Rows that belong to no request hold NaN."""
        torch.manual_seed(0)
        queries, keys = zip(*self.lengths, strict=True)
        count, (q_heads, kv_heads) = len(queries), self.heads
        keywords = dict(self.options)
        if self.padded:
            pads = [i % 3 for i in range(count)]
            ends = [pad + length for pad, length in zip(pads, keys, strict=True)]
            row, key = torch.arange(max(queries)), torch.arange(max(ends))
            live_q = row < ints(queries)[:, None]
            live_k = (key >= ints(pads)[:, None]) & (key < ints(ends)[:, None])
            for name, values in (("seqused_q", queries), ("seqused_k", ends), ("leftpad_k", pads)):
                keywords[name] = ints(values, device)
        else:
            live_q, live_k = (torch.arange(sum(x) + 3) < sum(x) for x in (queries, keys))
            keywords.update(cu_seqlens_q=edges(queries, device), cu_seqlens_k=edges(keys, device))

        def tokens(live, heads, size):
            values = torch.randn(*live.shape, heads, size)
            return values.where(live[..., None, None], torch.nan).to(device, self.dtype)

        leaves = {
            "q": tokens(live_q, q_heads, self.sizes[0]),
            "k": tokens(live_k, kv_heads, self.sizes[0]),
            "v": tokens(live_k, kv_heads, self.sizes[1]),
        }
        if self.sinks:
            leaves["sinks"] = torch.randn(q_heads).to(device)
        if self.alibi:
            keywords["alibi_slopes"] = torch.rand(count, q_heads).to(device) / 4
        if self.request_scales:
            keywords["softmax_scale"] = torch.rand(count).to(device) / 4 + 0.1
        return leaves, keywords

    def check(self, device="cpu", attend=attention):
        """Hold the gradients of a loss on both the output and the LSE to the reference's."""
        __tracebackhide__ = True
        leaves, keywords = self.draw(device)
        exact_leaves = {name: x.double().requires_grad_() for name, x in leaves.items()}
        exact = differentiable_reference(**exact_leaves, **keywords)
        leaves = {name: x.requires_grad_() for name, x in leaves.items()}
        results = attend(**leaves, **keywords, return_lse=True)
        assert_near(results[0], exact[0], TOLERANCE[self.dtype], "out")

        seeds = [torch.randn_like(x) for x in results]
        gradients = torch.autograd.grad(results, list(leaves.values()), seeds)
        wanted = torch.autograd.grad(
            exact, list(exact_leaves.values()), [x.double() for x in seeds]
        )
        for name, gradient, truth in zip(leaves, gradients, wanted, strict=True):
            assert gradient.dtype == leaves[name].dtype
            assert_near(gradient, truth, TOLERANCE[self.dtype], f"the gradient of {name}")


UNEVEN = ((70, 70), (0, 5), (1, 90), (9, 0), (40, 13), (150, 190))
CASES = {
    "full": GradientCase(UNEVEN),
    "causal": GradientCase(UNEVEN, options={"causal": True}),
    "padded": GradientCase(UNEVEN, padded=True, sinks=True, options={"causal": True}),
    "window": GradientCase(
        UNEVEN, sinks=True, options={"window_size": (20, 0), "softmax_scale": 0.7}
    ),
    "two-sided": GradientCase(UNEVEN, heads=(3, 1), options={"window_size": (3, 37)}),
    "upper-triangle": GradientCase(UNEVEN, heads=(2, 2), options={"window_size": (0, -1)}),
    "softcap-alibi": GradientCase(
        UNEVEN, alibi=True, request_scales=True, options={"softcap": 2.0}
    ),
    "odd-heads": GradientCase(UNEVEN[1:5], padded=True, sizes=(21, 10), dtype=torch.float16),
    "long-bfloat16": GradientCase(
        ((300, 700),), sizes=(64, 64), dtype=torch.bfloat16, sinks=True, options={"causal": True}
    ),
}
