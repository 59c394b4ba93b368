"""Time the backward pass, and both passes together, beside SDPA and FlexAttention."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attn_backend.kernels.cards import describe
from attn_backend.nn import AttentionConfig, NativeCore, SdpaCore
from benchmarks.results import (
    Record,
    add_result_options,
    caption,
    describe_failure,
    provenance,
    save,
)
from benchmarks.small_calls import small_call_rows, time_small_calls
from benchmarks.tables import RATIO, Rows, Table, figure, plain_table, quotient

LAYERS = {
    "32/32 heads of 128": AttentionConfig(q_heads=32, kv_heads=32, head_size=128),
    "32/8 heads of 128": AttentionConfig(q_heads=32, kv_heads=8, head_size=128),
    "64/8 heads of 64": AttentionConfig(q_heads=64, kv_heads=8, head_size=64),
    "gpt-oss's window": AttentionConfig(
        q_heads=64, kv_heads=8, head_size=64, window_size_left=127, sinks=True
    ),
}
OURS, UNORDERED, FLEX = "Ours", "Unordered", "Flex"
BACKENDS = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
PEERS = (*BACKENDS, FLEX)
PASSES = ("backward", "both")
BATCHES = ((8, 1 / 8), (1, 1), (1, 4))
"""Sequences, and the length of each as a multiple of `--tokens`."""
ROUNDS = 5
CALLS = 8
TOLERANCE = 0.02  # between two sets of bf16 gradients, each with its own rounding

Gradients = Callable[[], tuple[torch.Tensor, ...]]


def _flex(config: AttentionConfig, q: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Compiled for this shape, with its block mask made beforehand. Sinks apply by the LSE."""

    def sees(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query - key <= config.window_size_left)

    length = q.shape[1]
    mask = torch.compile(create_block_mask)(sees, None, None, length, length, device=q.device)

    def attend(*qkv: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        out, lse = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_lse=True)
        return (out * (lse - sinks[:, None]).sigmoid()[..., None]).to(q.dtype).transpose(1, 2)

    return torch.compile(attend, dynamic=False)


def _contenders(config: AttentionConfig, device: torch.device) -> list[str]:
    """The first peer's gradients are the measure of the others'."""
    if device.type == "cuda":
        return [OURS, UNORDERED, *([FLEX] if config.sinks else BACKENDS)]
    return [OURS] if config.sinks else [OURS, "SDPA flash"]


def _passes(
    name: str, config: AttentionConfig, leaves: Sequence[torch.Tensor], seed: torch.Tensor
) -> dict[str, Gradients]:
    core: Callable[..., torch.Tensor]
    if name in PEERS:
        core = _flex(config, seed) if name == FLEX else SdpaCore(config)
    else:
        core = NativeCore(config, deterministic=name == OURS)
    attend = partial(core, *leaves[:3], sinks=leaves[3] if config.sinks else None)
    passes = {"both": lambda: torch.autograd.grad(attend(), leaves, seed)}
    if name == FLEX:  # A compiled graph gives its saved tensors away, so it cannot be kept.
        return passes
    out = attend()
    return passes | {"backward": lambda: torch.autograd.grad(out, leaves, seed, retain_graph=True)}


def _only(name: str) -> list[SDPBackend]:
    return [BACKENDS.get(name, SDPBackend.FLASH_ATTENTION)]


def _milliseconds(call: Gradients, calls: int, wait: Callable[[], None]) -> float:
    call()  # Under its power limit, the card's clock depends on what ran just before.
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return 1e3 * (time.perf_counter() - began) / calls


def measure(config: AttentionConfig, rows: tuple[int, int], device: torch.device) -> Record:
    """Each contender's times on one causal bfloat16 problem, or its `failure`."""
    *leaves, seed = (
        torch.randn(*rows, heads, config.head_size, dtype=torch.bfloat16, device=device)
        for heads in (config.q_heads, config.kv_heads, config.kv_heads, config.q_heads)
    )
    leaves += [torch.randn(config.q_heads, device=device)] * config.sinks
    leaves = [x.requires_grad_() for x in leaves]
    results: Record = {}
    passes, gradients = {}, {}
    for name in _contenders(config, device):
        try:
            with sdpa_kernel(_only(name)):
                calls = _passes(name, config, leaves, seed)
                gradients[name] = calls["both"]()
            passes[name], results[name] = calls, {}
        except Exception as error:
            results[name] = {"failure": describe_failure(error)}

    wait = torch.get_device_module(device).synchronize
    samples: dict[tuple[str, str], list[float]] = {}
    repeats = CALLS if rows[1] <= 8192 else 1
    for _, name in product(range(ROUNDS), passes):
        for which, call in passes[name].items():
            with sdpa_kernel(_only(name)):
                samples.setdefault((name, which), []).append(_milliseconds(call, repeats, wait))
    for (name, which), times in samples.items():
        results[name][f"{which}_ms"] = median(times)

    peer = next((name for name in PEERS if name in gradients), None)
    for name in gradients.keys() - {peer} if peer else ():
        pairs = zip(gradients[name], gradients[str(peer)], strict=True)
        differences = [
            (mine - theirs).float().norm() / theirs.float().norm() for mine, theirs in pairs
        ]
        results[name]["difference"] = difference = float(torch.stack(differences).max())
        if not difference <= TOLERANCE:
            results[name]["failure"] = f"its gradients differ from {peer}'s by {difference:.3f}"
    return results


def backward_rows(results: Record) -> Rows:
    table = [["Layer", "Batch", "Pass", OURS, UNORDERED, *PEERS, "Speed-up", UNORDERED]]
    for which, run in product(PASSES, results["runs"]):
        entries = (run["contenders"].get(name, {}) for name in (OURS, UNORDERED, *PEERS))
        times = [None if "failure" in entry else entry.get(f"{which}_ms") for entry in entries]
        best = min(filter(None, times[2:]), default=None)
        ratios = (figure(quotient(best, ours), RATIO) for ours in times[:2])
        table.append(
            [run["layer"], run["batch"], which, *(figure(x, "{:.2f}") for x in times), *ratios]
        )
    return table


def backward_shortfalls(results: Record) -> list[str]:
    ran, planned = len(results["runs"]), len(LAYERS) * len(BATCHES)
    return [f"Only {ran} of {planned} shapes ran."] * (ran < planned) + [
        f"FAILED: {run['layer']}, {run['batch']}, {name}: {entry['failure'].splitlines()[0][:200]}"
        for run in results["runs"]
        for name, entry in run["contenders"].items()
        if "failure" in entry
    ]


def backward_report(results: Record, table: Table) -> str:
    notes = "Median milliseconds, host time included. The speed-up is over the better peer."
    listed = "\n".join(f"- {line}" for line in backward_shortfalls(results))
    tables = (table(rows(results)) for rows in (backward_rows, small_call_rows))
    return "\n\n".join([f"{caption(results)}\n{notes}", *tables, listed]).rstrip()


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backward", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of the middle batch")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    add_result_options(parser, "backward.json")
    options = parser.parse_args(arguments)
    device = torch.empty(0, device=options.device).device

    results = {"suite": "backward", "card": describe(device).name, **provenance(options.commit)}
    results |= {"method": {"rounds": ROUNDS, "calls": CALLS}, "runs": []}
    results["calls"] = time_small_calls(device)
    for (layer, config), (batch, multiple) in product(LAYERS.items(), BATCHES):
        length = int(options.tokens * multiple)
        timed = measure(config, (batch, length), device)
        results["runs"].append({"layer": layer, "batch": f"{batch}x{length}", "contenders": timed})
        save(results, options.out)
    print(backward_report(results, plain_table))
    return 1 if backward_shortfalls(results) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
