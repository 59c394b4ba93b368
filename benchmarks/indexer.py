"""Time sparse MLA's indexer: scoring every key, and picking each query's best."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.indexer import COLUMNS, MOST_HEADS, Tokens, split_pages
from attn_backend.kernels.selection import families_on, indexer_for
from attn_backend.kv import SCALE_BYTES
from attn_backend.spec import FP8
from benchmarks.cases import PAGE_SIZE
from benchmarks.inputs import sets_to_rotate
from benchmarks.limit import bytes_per_us
from benchmarks.mla import TOP_K
from benchmarks.results import Record, add_result_options, provenance, save
from benchmarks.tables import Rows, figure, plain_table
from benchmarks.timing import Graph, time_graphs

BATCHES = ((1, 1, 32768), (16, 1, 32768), (128, 1, 8192), (4, 1, 131072), (1, 2048, 32768))
"""Requests, and the queries and keys of each."""
KEY_BYTES = COLUMNS + SCALE_BYTES


def measure(requests: int, queries: int, keys: int, device: torch.device) -> Record:
    pages = requests * keys // PAGE_SIZE
    sets = sets_to_rotate(requests * keys * KEY_BYTES)
    caches = torch.empty(sets, pages, PAGE_SIZE, KEY_BYTES, dtype=torch.uint8, device=device)
    codes, scales = split_pages(caches.flatten(0, 1))
    codes.copy_(torch.randn(codes.shape, device=device))
    scales.fill_(1)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(requests, -1)
    order = torch.arange(requests * queries, dtype=torch.int32, device=device)
    tokens = Tokens(order // queries, keys - queries + 1 + order % queries, table, PAGE_SIZE, keys)
    q = torch.randn(len(order), MOST_HEADS, COLUMNS, device=device).to(FP8)
    weights = torch.randn(len(order), MOST_HEADS, device=device)
    positions = order.new_zeros(sets, len(order), TOP_K)
    indexer = indexer_for(families_on(describe(device))[0], device, MOST_HEADS)

    def pick(index: int) -> None:
        indexer.pick(q, weights, caches[index], tokens, positions[index])

    (us,) = time_graphs([Graph(pick, sets, device, spaced=True)])
    seen = codes.view(torch.uint8)[table[-1].long()].view(FP8).flatten(0, 1).double()
    scores = (seen @ q[-1].double().T).relu() @ weights[-1].double()
    picked = scores[positions[0, -1].long()].sort(descending=True).values
    right = torch.allclose(
        picked, scores.topk(TOP_K).values, rtol=0, atol=1e-3 * scores.std().item()
    )
    run: Record = {"requests": requests, "queries": queries, "keys": keys, "us": us}
    return run if right else run | {"failure": "the last query did not get its best keys"}


def indexer_rows(results: Record) -> Rows:
    """The share counts each key's bytes once."""
    rate = bytes_per_us(results["card"])
    table = [["Requests", "Queries", "Keys", "Time", "Share of the bandwidth"]]
    for run in results["runs"]:
        share = run["requests"] * run["keys"] * KEY_BYTES / rate / run["us"]
        cells = ["FAILED", ""] if "failure" in run else [figure(run["us"]), f"{share:.0%}"]
        table.append([*(f"{run[name]:,}" for name in ("requests", "queries", "keys")), *cells])
    return table


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.indexer", description=__doc__)
    parser.add_argument("--device", default="cuda")
    add_result_options(parser, "indexer.json")
    options = parser.parse_args(arguments)
    device = torch.empty(0, device=options.device).device
    results: Record = {"suite": "indexer", "card": describe(device).name, "runs": []}
    results |= provenance(options.commit)
    torch.manual_seed(0)
    for batch in BATCHES:
        results["runs"].append(measure(*batch, device))
        save(results, options.out)
    print(plain_table(indexer_rows(results)))
    return int(any("failure" in run for run in results["runs"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
