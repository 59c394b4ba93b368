"""Time the backward pass beside SDPA's flash backend: python -m benchmarks.backward."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_backend.nn import AttentionConfig, NativeCore, SdpaCore

LAYERS = {
    "32/32 heads of 128": AttentionConfig(q_heads=32, kv_heads=32, head_size=128),
    "32/8 heads of 128": AttentionConfig(q_heads=32, kv_heads=8, head_size=128),
    "64/8 heads of 64": AttentionConfig(q_heads=64, kv_heads=8, head_size=64),
}
BATCHES = (8, 1)
ROUNDS = 5
CALLS = 8

Backward = Callable[[], tuple[torch.Tensor, ...]]


def _backward_passes(config: AttentionConfig, rows: tuple[int, int], device: str) -> list[Backward]:
    """Ours and SDPA's, of the same causal bfloat16 problem."""
    *leaves, seed = (
        torch.randn(*rows, heads, config.head_size, dtype=torch.bfloat16, device=device)
        for heads in (config.q_heads, config.kv_heads, config.kv_heads, config.q_heads)
    )
    leaves = [x.requires_grad_() for x in leaves]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        outs = [core(config)(*leaves) for core in (NativeCore, SdpaCore)]
    return [partial(torch.autograd.grad, out, leaves, seed, retain_graph=True) for out in outs]


def _milliseconds(backward: Backward, wait: Callable[[], None]) -> float:
    wait()
    began = time.perf_counter()
    for _ in range(CALLS):
        backward()
    wait()
    return 1e3 * (time.perf_counter() - began) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of a whole batch")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    wait = torch.get_device_module(options.device).synchronize

    print("| Layer | Batch | Ours, ms | SDPA flash, ms | Speed-up | Largest relative difference |")
    print("|---|---|---|---|---|---|")
    for name, config in LAYERS.items():
        for batch in BATCHES:
            length = options.tokens // batch
            passes = _backward_passes(config, (batch, length), options.device)
            difference = max(
                float((mine - theirs).float().norm() / theirs.float().norm())
                for mine, theirs in zip(*(backward() for backward in passes), strict=True)
            )
            rounds = [[_milliseconds(backward, wait) for backward in passes] for _ in range(ROUNDS)]
            ours, sdpa = map(median, zip(*rounds, strict=True))
            print(
                f"| {name} | {batch} x {length} | {ours:.2f} | {sdpa:.2f} | {sdpa / ours:.2f} "
                f"| {difference:.4f} |"
            )


if __name__ == "__main__":
    main()
