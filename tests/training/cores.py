"""Problems for any core, and their answers: SDPA's, or the reference's where there are sinks."""

from dataclasses import dataclass, replace

import torch

from attn_backend.nn import AttentionConfig, SdpaCore
from attn_backend.nn.core import Inputs
from tests.training.oracle import TOLERANCE, assert_near, differentiable_reference, edges

BASE = AttentionConfig(q_heads=12, kv_heads=2, head_size=16)
DOCUMENTS = (61, 0, 1, 5, 33, 2, 48)


@dataclass(frozen=True)
class CoreCase:
    config: AttentionConfig = BASE
    lengths: tuple[int, ...] = DOCUMENTS
    padded: bool = False
    dtype: torch.dtype = torch.float32

    def check(self, attend, device="cpu", gradients=True, by_reference=False):
        """`attend` is called as a core is, with the whole batch."""
        __tracebackhide__ = True
        torch.manual_seed(0)
        config = self.config
        rows = (len(self.lengths), self.lengths[0]) if self.padded else (sum(self.lengths),)
        shapes = {
            "q": (*rows, config.q_heads, config.head_size),
            "k": (*rows, config.kv_heads, config.head_size),
            "v": (*rows, config.kv_heads, config.out_size),
            **({"sinks": (config.q_heads,)} if config.sinks else {}),
        }
        leaves = {name: torch.randn(shape).to(device, self.dtype) for name, shape in shapes.items()}
        exact_leaves = {name: x.double().requires_grad_() for name, x in leaves.items()}
        cu_seqlens = None if self.padded else edges(self.lengths, device)
        slopes = torch.rand(config.q_heads).to(device) / 4 if config.alibi else None

        leaves = {name: x.requires_grad_(gradients) for name, x in leaves.items()}
        out = attend(**leaves, cu_seqlens=cu_seqlens, alibi_slopes=slopes)
        answer = by_the_reference if by_reference or config.sinks or config.softcap else by_sdpa
        exact = answer(config, exact_leaves, cu_seqlens, slopes)
        pairs = {"out": (out, exact)}
        if gradients:
            seed = torch.randn(out.shape).to(out)
            out.backward(seed)
            exact.backward(seed.double())
            pairs |= {f"d_{name}": (leaves[name].grad, x.grad) for name, x in exact_leaves.items()}
        assert out.dtype == self.dtype
        for name, (actual, wanted) in pairs.items():
            assert_near(actual, wanted, TOLERANCE[self.dtype], name)


def by_sdpa(config, leaves, cu_seqlens, slopes):
    inputs = Inputs(**leaves, cu_seqlens=cu_seqlens, sinks=None, alibi_slopes=slopes)
    return SdpaCore(config)._attend(inputs)  # Past the checks, which refuse float64.


def by_the_reference(config, leaves, cu_seqlens, slopes):
    """It reads the config's fields, and none of the properties that the cores share."""
    return differentiable_reference(
        **leaves,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        softmax_scale=config.softmax_scale,
        causal=config.causal,
        window_size=(config.window_size_left, -1),
        softcap=config.softcap,
        alibi_slopes=slopes,
    )[0]


def case(lengths=DOCUMENTS, padded=False, dtype=torch.float32, **changes):
    return CoreCase(replace(BASE, **changes), lengths, padded, dtype)


CASES = {
    f"{layout}-{scale}-scale-{reach}": case(
        lengths, layout == "padded", softmax_scale=value, window_size_left=left
    )
    for layout, lengths in (("packed", DOCUMENTS), ("padded", (37, 37, 37)))
    for scale, value in (("default", None), ("custom", 0.6))
    for reach, left in (("unbounded", -1), ("window", 11))
} | {
    "sinks": case(sinks=True),
    "sinks-padded-window": case((37, 37), True, sinks=True, window_size_left=3, softmax_scale=0.6),
    "softcap": case(softcap=1.5, window_size_left=30),
    "alibi": case(alibi=True),
    "alibi-padded": case((20, 20), True, alibi=True, causal=False),
    "bidirectional": case(causal=False),
    "bidirectional-window": case(causal=False, window_size_left=9),
    "own-token-only": case(window_size_left=0),
    "wide-window": case(window_size_left=40),
    "one-kv-head": case(kv_heads=1),
    "ungrouped-narrow-values": case(kv_heads=12, value_size=8),
    "one-token": case((1,)),
    "one-token-padded": case((1, 1), True),
    "bfloat16": case(dtype=torch.bfloat16, sinks=True, window_size_left=20),
}
