"""Tables from the results of the engine and host-time benchmarks."""

from __future__ import annotations

from statistics import median

from benchmarks.llm.setup import FA3, NO_ATTENTION, OURS
from benchmarks.results import Record, caption
from benchmarks.tables import RATIO, Table, figure, quotient

Samples = dict[tuple[str, str, str], dict[str, list[float]]]
"""Measurements by (model, cache, what was measured), then by backend."""


def failures(results: Record) -> list[str]:
    return [
        f"{run['model']}, {run['cache']}, {run['backend']}: {run['failure'].splitlines()[0][:300]}"
        for run in results["runs"]
        if "failure" in run
    ]


def engine_report(results: Record, table: Table) -> str:
    samples = _samples(results, "workload", "tokens_per_second")
    for (model, _, workload), backends in samples.items():  # The bound holds for any cache.
        for (other_model, _, other_workload), others in samples.items():
            if (other_model, other_workload) == (model, workload) and NO_ATTENTION in others:
                backends.setdefault(NO_ATTENTION, others[NO_ATTENTION])
    names = _backends(samples)
    rows = [["Model", "Cache", "Workload", *names, "Ours/best stock", "Gap closed", "Spread"]]
    for key, backends in samples.items():
        speeds = {name: median(values) for name, values in backends.items()}
        stock = [speed for name, speed in speeds.items() if name not in (OURS, NO_ATTENTION)]
        spread = max((max(values) - min(values)) / median(values) for values in backends.values())
        rows.append(
            [
                *key,
                *(_with_count(backends.get(name)) for name in names),
                figure(quotient(speeds.get(OURS), max(stock, default=None)), "{:.3f}x"),
                figure(_gap_closed(speeds), "{:.0%}"),
                figure(spread or None, "{:.1%}"),
            ]
        )
    notes = (
        "Median tokens per second, with the number of runs. The gap lies between flash_attn and "
        "no attention (none). The spread is the widest range of one backend's runs."
    )
    return _report(results, notes, table(rows))


def host_report(results: Record, table: Table) -> str:
    samples = _samples(results, "call", "us")
    names = _backends(samples)
    rows = [["Model", "Cache", "Call", *names, "Speed-up"]]
    for key, backends in samples.items():
        times = {name: median(values) for name, values in backends.items()}
        cells = [figure(times.get(name)) for name in names]
        rows.append([*key, *cells, figure(quotient(times.get(FA3), times.get(OURS)), RATIO)])
    notes = "Median microseconds, of the CPU unless marked GPU. The speed-up is over flash_attn."
    return _report(results, notes, table(rows))


def _report(results: Record, notes: str, table: str) -> str:
    overrides = {key: results[key] for key in ("config", "settings") if results[key]}
    if overrides:
        notes += f" Overrides: {overrides}."
    failed = "\n".join(f"- FAILED: {line}" for line in failures(results))
    return f"{caption(results)}\n{notes}\n\n{table}\n\n{failed}".rstrip()


def _samples(results: Record, label: str, value: str) -> Samples:
    samples: Samples = {}
    for run in results["runs"]:
        if value in run:
            backends = samples.setdefault((run["model"], run["cache"], run[label]), {})
            backends.setdefault(run["backend"], []).append(run[value])
    return samples


def _backends(samples: Samples) -> list[str]:
    return list(dict.fromkeys(name for backends in samples.values() for name in backends))


def _with_count(values: list[float] | None) -> str:
    return f"{median(values):,.1f} ({len(values)})" if values else ""


def _gap_closed(speeds: dict[str, float]) -> float | None:
    if not {OURS, FA3, NO_ATTENTION} <= speeds.keys() or speeds[NO_ATTENTION] <= speeds[FA3]:
        return None
    return (speeds[OURS] - speeds[FA3]) / (speeds[NO_ATTENTION] - speeds[FA3])
