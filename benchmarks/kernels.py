"""Time one layer's attention: attn_backend, FlashAttention-3, vLLM's Triton kernel, FlashMLA."""

from __future__ import annotations

import argparse
import faulthandler
import math
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from tqdm import tqdm

from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import FAMILIES
from benchmarks.cases import PAGE_SIZE, Case, in_fp16, matching
from benchmarks.checkouts import load_checkout
from benchmarks.contenders import CHECKOUT, FORCED, OURS, PEERS, UNSHARED, entered, precompile
from benchmarks.measure import DeviceLostError, measure, new_row
from benchmarks.method import Method
from benchmarks.results import Record, add_result_options, load, provenance, save
from benchmarks.speedups import failures, with_peers_from
from benchmarks.suites import SUITES
from benchmarks.summary import kernel_report
from benchmarks.sweep import sweep, trees
from benchmarks.tables import plain_table

STDERR = 2


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument_group("suites, run in the order given (the yardstick)").add_argument
    for name, suite in SUITES.items():
        add(f"--{name}", dest="suites", action="append_const", const=name, help=suite.about)
    add("--all", dest="suites", action="store_const", const=[*SUITES], help="all of these")
    add("--cases", nargs="+", default=[], metavar="REGEX", help="run the names that match any")
    add("--fp16", action="store_true", help="run each shape in fp16, as cards before Ampere do")
    add("--seed", type=int, default=0, help="of the sweep and the trees")
    add("--count", type=int, default=40, help="cases in the sweep")
    add("--list", action="store_true", help="print the cases' names and stop")

    add = parser.add_argument_group("contenders").add_argument
    names = [OURS, UNSHARED, *PEERS]
    add("--contenders", nargs="+", choices=names, help="default: ours and a suite's peers")
    add("--kernel", choices=FAMILIES, help="force this family of ours")
    add("--against", nargs="+", type=Path, default=[], metavar="DIR", help="other checkouts")
    add("--without", action="append", default=[], metavar="NAME", help="leave this one out")
    add("--peers-from", type=Path, metavar="JSON", help="print against an earlier run's peers")

    add = parser.add_argument_group("method (as in an engine)").add_argument
    add(
        "--page-size",
        type=int,
        default=PAGE_SIZE,
        help="but for seeded and MLA cases (%(default)s)",
    )
    add("--back-to-back", action="store_true", help="put no ordinary kernel between calls")
    add("--batch-limits", action="store_true", help="size our plan for the batch, not an engine")

    add = parser.add_argument
    add("--resume", action="store_true", help="keep the cases that --out already holds")
    add("--timeout", type=float, default=60, help="seconds before a case counts as hung")
    add("--budget", type=float, default=math.inf, help="start no case after so many seconds")
    add("--device", default="cuda")
    add_result_options(parser, "kernels.json")
    options = parser.parse_args(arguments)

    if options.page_size < 1:
        parser.error("--page-size must be positive")
    options.method = Method(
        page_size=options.page_size,
        back_to_back=options.back_to_back,
        batch_limits=options.batch_limits,
    )
    options.suites = list(dict.fromkeys(options.suites or ["yardstick"]))
    if "families" in options.suites and (options.kernel or options.against):
        parser.error("--families forces its own; use --fp16 with --kernel or --against")
    options.cases = [case for suite in options.suites for case in _cases(suite, options)]
    if len({case.name for case in options.cases}) < len(options.cases):
        parser.error("with --fp16 the yardstick has the cases of --families; run them apart")
    if not options.cases:
        parser.error("--cases matches no case; --list prints their names")
    for root in options.against:
        try:
            load_checkout(root)
        except FileNotFoundError as error:
            parser.error(f"--against: {error}")
    if not options.list and options.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu --contenders ours runs the torch family")
    return options


def _cases(suite: str, options: argparse.Namespace) -> list[Case]:
    if suite == "sweep":
        cases = sweep(options.seed, options.count)
    else:
        cases = trees(options.seed) if suite == "trees" else SUITES[suite].cases()
    if suite not in ("sweep", "trees", "mla", "sparse"):
        cases = [replace(case, page_size=options.page_size) for case in cases]
    chosen = matching(in_fp16(cases) if options.fp16 else cases, options.cases)
    return [replace(case, kernel=options.kernel, suite=suite) for case in chosen]


def contenders_on(case: Case, options: argparse.Namespace) -> list[str]:
    suite = SUITES[case.suite]
    names = list(options.contenders or (OURS, *suite.peers))
    if suite.families and OURS in names:
        names.remove(OURS)
        names += [FORCED + family for family in suite.families]
    names += [f"{CHECKOUT}{root}" for root in options.against]
    return entered(case, [name for name in names if name not in options.without])


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    if options.list:
        print(*(case.name for case in options.cases), sep="\n")
        return 0
    deadline = time.monotonic() + options.budget
    earlier = load(options.peers_from) if options.peers_from else None
    device = torch.empty(0, device=options.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    results = _opening_results(options, device)
    if earlier and earlier.get("method") != results["method"]:
        sys.exit(f"{options.peers_from} was timed by another method; time the peers again")
    try:
        _run(results, options, device, deadline)
    except DeviceLostError as lost:
        print(lost, flush=True)
        # Only a new process gets a working CUDA context.
        command = [sys.executable, "-m", "benchmarks.kernels", *arguments, "--resume"]
        left = f"--budget={deadline - time.monotonic()}"
        faulthandler.cancel_dump_traceback_later()
        os.execv(sys.executable, [*command, left, "--without", lost.contender])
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


def _opening_results(options: argparse.Namespace, device: torch.device) -> Record:
    settings = {"method": asdict(options.method), "seed": options.seed}
    settings |= {"kernel": options.kernel, "fp16": options.fp16}
    if options.resume:
        results = load(options.out)
        if changed := [key for key, value in settings.items() if results.get(key) != value]:
            sys.exit(f"{options.out} was timed with another {changed[0]}; name another --out")
    else:
        results = {"suite": "kernels", "card": describe(device).name, **provenance(options.commit)}
        results |= settings | {"planned": {}, "cases": {}}
    for suite, count in Counter(case.suite for case in options.cases).items():
        results["planned"][suite] = max(count, results["planned"].get(suite, 0))
    return results


def _run(
    results: Record, options: argparse.Namespace, device: torch.device, deadline: float
) -> None:
    rows = results["cases"]
    entries = {
        case: contenders
        for case in options.cases
        if (contenders := contenders_on(case, options))
        and not rows.get(case.name, {}).get("contenders", {}).keys() >= set(contenders)
    }
    began = time.perf_counter()
    precompile(entries, options.method, device)
    print(f"Compiled in {time.perf_counter() - began:.1f} s.", file=sys.stderr)
    for case in tqdm(entries, unit="case", mininterval=0.1 if sys.stderr.isatty() else 15):
        if time.monotonic() > deadline:
            break
        faulthandler.dump_traceback_later(options.timeout, file=STDERR, exit=True)
        method = options.method
        if SUITES[case.suite].back_to_back:
            method = replace(method, back_to_back=True)
        timed = rows.setdefault(case.name, new_row(case, method, results["card"]))["contenders"]
        results["running"] = case.name  # stays in the file if the case hangs or crashes
        save(results, options.out)
        try:
            timed |= measure(case, entries[case], device, method)
        except DeviceLostError as lost:
            timed[lost.contender] = {"failure": f"{lost}. Its later cases were not run."}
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
