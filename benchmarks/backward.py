"""Time the backward pass, and both passes together, beside SDPA's flash and cuDNN backends."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from itertools import product
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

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
from benchmarks.tables import RATIO, Rows, Table, figure, plain_table, quotient

LAYERS = {
    "32/32 heads of 128": AttentionConfig(q_heads=32, kv_heads=32, head_size=128),
    "32/8 heads of 128": AttentionConfig(q_heads=32, kv_heads=8, head_size=128),
    "64/8 heads of 64": AttentionConfig(q_heads=64, kv_heads=8, head_size=64),
}
BACKENDS = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
OURS = "Ours"
PASSES = ("backward", "both")
BATCHES = (8, 1)
ROUNDS = 5
CALLS = 8
TOLERANCE = 0.02  # between two sets of bf16 gradients, each with its own rounding

Gradients = Callable[[], tuple[torch.Tensor, ...]]


def _passes(
    name: str, config: AttentionConfig, leaves: Sequence[torch.Tensor], seed: torch.Tensor
) -> dict[str, Gradients]:
    core = NativeCore(config) if name == OURS else SdpaCore(config)
    out = core(*leaves)
    return {
        "backward": lambda: torch.autograd.grad(out, leaves, seed, retain_graph=True),
        "both": lambda: torch.autograd.grad(core(*leaves), leaves, seed),
    }


def _only(name: str) -> list[SDPBackend]:
    return [BACKENDS.get(name, SDPBackend.FLASH_ATTENTION)]


def _milliseconds(call: Gradients, wait: Callable[[], None]) -> float:
    wait()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    wait()
    return 1e3 * (time.perf_counter() - began) / CALLS


def measure(config: AttentionConfig, rows: tuple[int, int], device: torch.device) -> Record:
    """Each contender's times on one causal bfloat16 problem, or its `failure`."""
    *leaves, seed = (
        torch.randn(*rows, heads, config.head_size, dtype=torch.bfloat16, device=device)
        for heads in (config.q_heads, config.kv_heads, config.kv_heads, config.q_heads)
    )
    leaves = [x.requires_grad_() for x in leaves]
    results: Record = {}
    passes, gradients = {}, {}
    for name in (OURS, *BACKENDS) if device.type == "cuda" else (OURS, "SDPA flash"):
        try:
            with sdpa_kernel(_only(name)):
                calls = _passes(name, config, leaves, seed)
                gradients[name] = calls["backward"]()
            passes[name], results[name] = calls, {}
        except Exception as error:
            results[name] = {"failure": describe_failure(error)}

    wait = torch.get_device_module(device).synchronize
    samples: dict[tuple[str, str], list[float]] = {}
    for _, name, which in product(range(ROUNDS), passes, PASSES):
        with sdpa_kernel(_only(name)):
            samples.setdefault((name, which), []).append(_milliseconds(passes[name][which], wait))
    for (name, which), times in samples.items():
        results[name][f"{which}_ms"] = median(times)

    for name in gradients.keys() - {"SDPA flash"} if "SDPA flash" in gradients else ():
        pairs = zip(gradients[name], gradients["SDPA flash"], strict=True)
        differences = [
            (mine - flash).float().norm() / flash.float().norm() for mine, flash in pairs
        ]
        results[name]["difference"] = difference = float(torch.stack(differences).max())
        if not difference <= TOLERANCE:
            results[name]["failure"] = f"its gradients differ from SDPA flash's by {difference:.3f}"
    return results


def backward_rows(results: Record) -> Rows:
    table = [["Layer", "Batch", "Pass", OURS, *BACKENDS, "Speed-up"]]
    for which, run in product(PASSES, results["runs"]):
        entries = (run["contenders"].get(name, {}) for name in (OURS, *BACKENDS))
        times = [None if "failure" in entry else entry.get(f"{which}_ms") for entry in entries]
        ratio = quotient(min(filter(None, times[1:]), default=None), times[0])
        cells = [*(figure(ms, "{:.2f}") for ms in times), figure(ratio, RATIO)]
        table.append([run["layer"], run["batch"], which, *cells])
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
    return f"{caption(results)}\n{notes}\n\n{table(backward_rows(results))}\n\n{listed}".rstrip()


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backward", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of a whole batch")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    add_result_options(parser, "backward.json")
    options = parser.parse_args(arguments)
    device = torch.empty(0, device=options.device).device

    results = {"suite": "backward", "card": describe(device).name, **provenance(options.commit)}
    results |= {"method": {"rounds": ROUNDS, "calls": CALLS}, "runs": []}
    for (layer, config), batch in product(LAYERS.items(), BATCHES):
        length = options.tokens // batch
        timed = measure(config, (batch, length), device)
        results["runs"].append({"layer": layer, "batch": f"{batch}x{length}", "contenders": timed})
        save(results, options.out)
    print(backward_report(results, plain_table))
    return 1 if backward_shortfalls(results) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
