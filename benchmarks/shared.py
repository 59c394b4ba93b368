"""Batches whose requests name the same pages."""

from __future__ import annotations

from benchmarks.cases import Case, Layer, Request

LAYERS = {"llama8b": Layer(32, 8, 128), "gptoss-full": Layer(64, 8, 64, sinks=True)}
BATCHES = {  # groups, requests in each; keys shared by all, by a group, and by none
    "system-64x8k": (1, 64, 0, 8192, 256),
    "agents-32x32k": (1, 32, 0, 32768, 1024),
    "rollouts-16x16": (16, 16, 0, 4096, 512),
    "tree-8x8": (8, 8, 2048, 6144, 256),
    "pairs-32x2": (32, 2, 0, 2048, 512),
}


def shared() -> list[Case]:
    """Twenty decodes."""
    return [
        Case(f"{model}/{batch}/{kv}", layer, _requests(*sizes), kv)
        for model, layer in LAYERS.items()
        for batch, sizes in BATCHES.items()
        for kv in ("bf16", "fp8")
    ]


def _requests(groups: int, size: int, common: int, grouped: int, own: int) -> tuple[Request, ...]:
    return tuple(
        Request(1, common + grouped + own, ((0, common), (1 + group, common + grouped)))
        for group in range(groups)
        for _ in range(size)
    )
