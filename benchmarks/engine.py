"""Time a whole vLLM engine, on its default settings, with each of a list of attention backends."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.llm.setup import FA3, OURS, add_setup_options, card_gib, setups_from
from benchmarks.llm.summary import engine_report, failures
from benchmarks.llm.turns import Turns, waves
from benchmarks.llm.workloads import USUAL_WORKLOADS, WORKLOADS, timed_runs, warm_up
from benchmarks.results import add_result_options, load, provenance
from benchmarks.tables import plain_table


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    add_setup_options(parser, backends=[OURS, FA3], caches=["bf16"])
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*USUAL_WORKLOADS])
    add("--rounds", type=int, default=3, help="turns of each engine on each workload (3)")
    add("--repeats", type=int, default=1, help="timed runs in a turn (1)")
    add("--budget", type=float, default=math.inf, help="end within so many seconds")
    add("--memory", type=float, metavar="GIB", help="for the engines of a wave (the card's)")
    add("--wait-for", type=Path, metavar="FILE", help="start up, but time nothing until it exists")
    add("--append", action="store_true", help="add to the runs that --out already holds")
    add_result_options(parser, "engine.json")
    options = parser.parse_args(arguments)

    overrides = {"config": options.config, "settings": options.settings}
    results = {"suite": "engine", **provenance(options.commit), **overrides}
    results |= {"planned": [], "runs": []}
    if options.append and options.out.exists():
        earlier = load(options.out)
        if any(earlier.get(key) != results[key] for key in ("commit", "config", "settings")):
            parser.error(f"{options.out} is of another commit, --config or --settings")
        results = earlier
    workloads = {name: WORKLOADS[name] for name in options.workloads}
    setups = setups_from(options, max(each.cached_tokens for each in workloads.values()))
    results["planned"] += [setup.labels | {"workloads": [*workloads]} for setup in setups]
    Turns(
        results=results,
        out=options.out,
        warm_up=partial(warm_up, workloads=[*workloads.values()]),
        jobs={
            name: partial(timed_runs, name=name, workload=workload, repeats=options.repeats)
            for name, workload in workloads.items()
        },
        rounds=options.rounds,
        budget=options.budget,
        gate=options.wait_for,
    ).run(waves(setups, options.memory or card_gib()))
    print(engine_report(results, plain_table))
    return 1 if failures(results) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
