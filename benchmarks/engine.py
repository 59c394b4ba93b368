"""Measure the throughput of a whole vLLM engine with each of a list of attention backends."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from benchmarks.llm.setup import FA3, NO_ATTENTION, OURS, add_setup_options, setups_from
from benchmarks.llm.summary import engine_report, failures
from benchmarks.llm.turns import take_turns
from benchmarks.llm.workloads import WORKLOADS, throughput
from benchmarks.results import add_result_options, load, provenance
from benchmarks.tables import plain_table


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    add_setup_options(parser, backends=[OURS, FA3, NO_ATTENTION])
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    add("--rounds", type=int, default=3, help="engines started per backend, alternating (3)")
    add("--repeats", type=int, help="timed runs per engine (prompt 5, generate 3, batch 1)")
    add("--budget", type=float, default=float("inf"), help="start no engine after so many seconds")
    add("--append", action="store_true", help="add to the runs that --out already holds")
    add_result_options(parser, "engine.json")
    options = parser.parse_args(arguments)

    workloads = {
        name: replace(WORKLOADS[name], repeats=options.repeats or WORKLOADS[name].repeats)
        for name in options.workloads
    }
    overrides = {"config": options.config, "settings": options.settings}
    results = {"suite": "engine", **provenance(options.commit), **overrides, "runs": []}
    if options.append and options.out.exists():
        results = load(options.out)
        if any(results.get(key) != value for key, value in overrides.items()):
            parser.error(f"{options.out} was measured with another --config or --settings")
    job = partial(throughput, workloads=workloads)
    take_turns(setups_from(options) * options.rounds, job, results, options.out, options.budget)
    print(engine_report(results, plain_table))
    return 1 if failures(results) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
