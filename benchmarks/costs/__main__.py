"""Measure the costs that the planner balances, and print them beside the present ones."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import torch

from attn_backend import Limits, Plan
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import FAMILIES
from benchmarks.cases import DTYPES, PAGE_SIZE
from benchmarks.costs.fit import Shape, fit, shapes
from benchmarks.costs.phases import Phase, phases
from benchmarks.costs.summary import cost_report, cost_shortfalls
from benchmarks.inputs import build_inputs
from benchmarks.results import Record, add_result_options, describe_failure, provenance, save
from benchmarks.runner import our_runner, problem_of
from benchmarks.tables import plain_table
from benchmarks.timing import time_runners


def _plan(phase: Phase, limits: Limits, device: torch.device) -> Plan:
    return Plan(problem_of(phase.case), limits, device, kernel=phase.case.kernel)


def _nanoseconds(phase: Phase, shape: Shape, device: torch.device) -> float:
    inputs = build_inputs(shape.case(phase), device)
    runner = our_runner(inputs, _plan(phase, shape.limits(phase), device))
    (microseconds,) = time_runners(runner)
    if not runner.out.isfinite().all():
        raise RuntimeError(f"rows are unwritten or not finite on {shape}")
    return 1e3 * microseconds


def refit(phase: Phase, device: torch.device) -> Record:
    batches = shapes(phase)
    times = [_nanoseconds(phase, shape, device) for shape in batches]
    fitted, misfit = fit(batches, times)
    return {"fitted": fitted, "misfit": misfit, "nanoseconds": times}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    add = parser.add_argument
    add("--head-sizes", nargs="+", type=int, default=[64, 128, 576], help="576 is MLA's decode")
    add("--caches", nargs="+", choices=DTYPES, default=["fp16", "fp8"])
    add("--kernel", choices=FAMILIES, help="force this family")
    add("--device", default="cuda")
    add_result_options(parser, "costs.json")
    options = parser.parse_args(arguments)
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    device = torch.empty(0, device=options.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    card = describe(device)
    chosen = []
    for head_size, kv in product(options.head_sizes, options.caches):
        chosen += (found := phases(card, head_size, kv, options.kernel))
        if not found:
            print(f"No CUDA family serves heads of {head_size} in {kv} here.", file=sys.stderr)
    if not chosen:
        parser.error("only the CUDA families have costs; `attn-backend info` lists this card's")

    with ThreadPoolExecutor() as pool:  # A failure shows again when its kernel is timed.
        for phase in {(phase.case, phase.limits): phase for phase in chosen}.values():
            pool.submit(_plan, phase, phase.limits, device)
    results = {"suite": "costs", "card": card.name, **provenance(options.commit)}
    results |= {"method": {"page_size": PAGE_SIZE}, "planned": len(chosen), "runs": []}
    for phase in chosen:
        try:
            measured = refit(phase, device)
        except Exception as error:
            measured = {"failure": describe_failure(error)}
        results["runs"].append({"phase": phase.name, "present": phase.present} | measured)
        save(results, options.out)
        torch.cuda.empty_cache()
    print(cost_report(results, plain_table))
    return 1 if cost_shortfalls(results) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
