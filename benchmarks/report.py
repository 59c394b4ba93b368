"""Turn a benchmark's JSON into Markdown tables, and kernel results into a chart."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.backward import backward_report
from benchmarks.caches import accuracy_rows
from benchmarks.chart import draw
from benchmarks.costs.summary import cost_report
from benchmarks.llm.summary import engine_report, host_report
from benchmarks.results import load
from benchmarks.summary import kernel_report
from benchmarks.tables import markdown_table

REPORTS = {
    "kernels": kernel_report,
    "yardstick": kernel_report,
    "sweep": kernel_report,
    "mla": kernel_report,
    "heads": kernel_report,
    "engine": engine_report,
    "host": host_report,
    "backward": backward_report,
    "costs": cost_report,
    "cache_accuracy": lambda results, table: table(accuracy_rows(results)),
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="JSON written by one of the benchmarks")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups into this .svg or .png")
    options = parser.parse_args(arguments)
    results = load(options.results)
    report = REPORTS[results["suite"]]
    if options.chart and report is not kernel_report:
        parser.error("--chart needs the results of benchmarks.kernels")
    print(report(results, markdown_table))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main(sys.argv[1:])
