"""The fitted costs beside the present ones."""

from __future__ import annotations

from benchmarks.costs.fit import TERMS
from benchmarks.results import Record, caption
from benchmarks.tables import Rows, Table


def cost_rows(results: Record) -> Rows:
    def cell(run: Record, term: str) -> str:
        present = f" ({run['present'][term]:,})" if term in run["present"] else ""
        return f"{run['fitted'][term]:,.0f}{present}"

    return [["Kernel", *map(str.capitalize, TERMS), "Misfit"]] + [
        [run["phase"], *(cell(run, term) for term in TERMS), f"{run['misfit']:.0%}"]
        for run in results["runs"]
        if "failure" not in run
    ]


def cost_shortfalls(results: Record) -> list[str]:
    ran, planned = len(results["runs"]), results["planned"]
    return [f"Only {ran} of {planned} kernels ran."] * (ran < planned) + [
        f"FAILED: {run['phase']}: {run['failure'].splitlines()[0][:200]}"
        for run in results["runs"]
        if "failure" in run
    ]


def cost_report(results: Record, table: Table) -> str:
    notes = "Nanoseconds: fitted (present). The misfit is the fit's largest error on a batch."
    listed = "\n".join(f"- {line}" for line in cost_shortfalls(results))
    return f"{caption(results)}\n{notes}\n\n{table(cost_rows(results))}\n\n{listed}".rstrip()
