"""Time one layer's attention: attn_backend, FlashAttention-3, vLLM's Triton kernel, FlashMLA."""

from __future__ import annotations

import argparse
import faulthandler
import os
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import FAMILIES
from benchmarks.cases import Case, in_fp16, matching, other_heads, yardstick
from benchmarks.contenders import CONTENDERS, entered, precompile
from benchmarks.measure import DeviceLostError, measure, new_row
from benchmarks.mla import mla
from benchmarks.results import Record, add_result_options, load, provenance, save
from benchmarks.summary import failures, kernel_report, with_peers_from
from benchmarks.sweep import sweep
from benchmarks.tables import plain_table

STDERR = 2


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=[], metavar="REGEX", help="run the names that match any")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all; no triton in a sweep")
    suites = parser.add_mutually_exclusive_group()
    others = {"sweep": "seeded shapes", "mla": "MLA's shapes", "heads": "other head sizes"}
    for name, shapes in others.items():
        text = f"{shapes} in place of the yardstick"
        suites.add_argument(f"--{name}", dest="suite", action="store_const", const=name, help=text)
    parser.set_defaults(suite="yardstick")
    add("--kernel", choices=FAMILIES, help="force this family of ours")
    add("--fp16", action="store_true", help="run each shape in fp16, as cards before Ampere do")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--count", type=int, default=40, help="cases in the sweep")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--resume", action="store_true", help="keep the cases that --out already holds")
    add("--peers-from", type=Path, metavar="JSON", help="print against an earlier run's peers")
    add("--timeout", type=float, default=60, help="seconds before a case counts as hung")
    add("--device", default="cuda")
    add_result_options(parser, "kernels.json")
    options = parser.parse_args(arguments)
    if not options.contenders:
        options.contenders = ["ours", "fa3"] if options.suite == "sweep" else [*CONTENDERS]
    drawn = partial(sweep, options.seed, options.count)
    suite = {"yardstick": yardstick, "sweep": drawn, "mla": mla, "heads": other_heads}[
        options.suite
    ]()
    chosen = matching(in_fp16(suite) if options.fp16 else suite, options.cases)
    options.cases = [replace(case, kernel=options.kernel) for case in chosen]
    if not options.cases:
        parser.error("--cases matches no case; --list prints their names")
    if not options.list and options.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu --contenders ours runs the torch family")
    return options


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    if options.list:
        print(*(case.name for case in options.cases), sep="\n")
        return 0
    earlier = load(options.peers_from) if options.peers_from else None
    device = torch.empty(0, device=options.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if options.resume:
        results = load(options.out)
    else:
        results = {"suite": options.suite, "card": describe(device).name}
        results |= provenance(options.commit) | {"seed": options.seed, "cases": {}}
        results |= {"kernel": options.kernel, "fp16": options.fp16}
    try:
        _run(results, options, device)
    except DeviceLostError as lost:
        print(lost, flush=True)
        others = [name for name in options.contenders if name != lost.contender]
        if others:  # Only a new process gets a working CUDA context.
            command = [sys.executable, "-m", "benchmarks.kernels", *arguments]
            os.execv(sys.executable, [*command, "--resume", "--contenders", *others])
    except Exception:  # The cases so far are still worth a table, which names the one that stopped.
        if "running" not in results:
            raise
        traceback.print_exc()
    finally:
        faulthandler.cancel_dump_traceback_later()
    if earlier:
        results = with_peers_from(results, earlier)
    print(kernel_report(results, plain_table))
    return 1 if failures(results) else 0


def _run(results: Record, options: argparse.Namespace, device: torch.device) -> None:
    rows = results["cases"]
    done = {name: row["contenders"].keys() for name, row in rows.items()}
    cases: list[Case] = [
        case
        for case in options.cases
        if not set(entered(case, options.contenders)).issubset(done.get(case.name, ()))
    ]
    began = time.perf_counter()
    precompile(cases, options.contenders, device)
    print(f"Compiled in {time.perf_counter() - began:.1f} s.", file=sys.stderr)
    for case in tqdm(cases, unit="case", mininterval=0.1 if sys.stderr.isatty() else 15):
        faulthandler.dump_traceback_later(options.timeout, file=STDERR, exit=True)
        entries = rows.setdefault(case.name, new_row(case))["contenders"]
        results["running"] = case.name  # stays in the file if the case hangs or crashes
        save(results, options.out)
        try:
            entries |= measure(case, entered(case, options.contenders), device)
        except DeviceLostError as lost:
            entries[lost.contender] = {"failure": f"{lost}. Its later cases were not run."}
            save(results, options.out)
            raise
        _release_memory(device)
    results.pop("running", None)
    save(results, options.out)


def _release_memory(device: torch.device) -> None:
    """Dead graphs keep their pools, and the allocator cannot reclaim them during a capture."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.memory_reserved(device) > total / 4:
            torch.cuda.empty_cache()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
