"""The host's time for one small eager call, beside SDPA's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_backend import attention
from attn_backend.integrations.flash_attn import flash_attn_with_kvcache
from benchmarks.results import Record
from benchmarks.tables import RATIO, Rows, figure
from benchmarks.timing import host_us

ROUNDS = 5


def time_small_calls(device: torch.device) -> Record:
    """By call, our microseconds and SDPA's, which has no append and only attends."""
    q, k, v, seed = torch.randn(4, 2, 64, 8, 64, dtype=torch.bfloat16, device=device)
    new = [x[:, :1].clone() for x in (q, k, v)]
    lengths = torch.tensor([20, 50], dtype=torch.int32, device=device)
    ours, theirs = (
        partial(attention, causal=True),
        partial(scaled_dot_product_attention, is_causal=True),
    )

    def both(attend: Callable[..., torch.Tensor]) -> Callable[[], object]:
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        return lambda: torch.autograd.grad(attend(*leaves), leaves, seed)

    append = partial(flash_attn_with_kvcache, new[0], k, v, *new[1:], cache_seqlens=lengths)
    pages = [x.view(8, 16, 8, 64) for x in (k, v)]
    table = torch.arange(8, dtype=torch.int32, device=device).view(2, 4)
    paged = partial(append.func, new[0], *pages, *new[1:], cache_seqlens=lengths, block_table=table)
    pairs = {
        "forward": (partial(ours, q, k, v), partial(theirs, q, k, v)),
        "forward and backward": (both(ours), both(theirs)),
        "append to a cache, and attend": (append, partial(theirs, q, k, v)),
        "the same, paged": (paged, partial(theirs, q, k, v)),
    }
    times = {}
    for name, pair in pairs.items():
        rounds = [[host_us(call, 10) for call in pair] for _ in range(ROUNDS)]
        times[name] = [median(samples) for samples in zip(*rounds, strict=True)]
    return times


def small_call_rows(results: Record) -> Rows:
    return [["Host microseconds", "Ours", "SDPA", "Ours over SDPA"]] + [
        [name, figure(ours), figure(theirs), figure(ours / theirs, RATIO)]
        for name, (ours, theirs) in results.get("calls", {}).items()
    ]
