"""Tables from the results of the engine and host-time benchmarks."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from benchmarks.llm.setup import FA3, NO_ATTENTION, OURS
from benchmarks.results import Record, caption
from benchmarks.tables import RATIO, Rows, Table, figure, quotient

Key = tuple[str, str, str]
"""The model, the cache, and what was measured."""
TITLES = {OURS: "Ours", FA3: "FA3", NO_ATTENTION: "No attention"}
TITLES |= {"flash_attn_mla": "FA3's MLA", "triton_attn": "Triton"}
MOST_UNCACHED = 128  # vLLM computes a cached prompt's last page again.


def failures(results: Record) -> list[str]:
    return [
        f"{_engine(run)}: {run['failure'].splitlines()[0][:300]}"
        for run in results["runs"]
        if "failure" in run
    ]


def engine_report(results: Record, table: Table) -> str:
    notes = (
        "Median seconds to prefill + to decode, each with the range of its runs over the median. "
        "The speed-up is of their sum, over the best stock backend. The weights are random."
    )
    return _report(results, notes, table(engine_rows(results)), engine_findings(results))


def engine_rows(results: Record) -> Rows:
    samples = _samples(results, "workload")
    names = _backends(samples)
    ratios = engine_speedups(results), engine_speedups(results, decode_only=True)
    titles = (TITLES.get(name, name) for name in names)
    rows = [["Model", "Cache", "Workload", *titles, "Runs", "Speed-up", "Of decode"]]
    for key, backends in samples.items():
        counts = sorted({len(runs) for runs in backends.values()})
        cells = [_phases(backends[name]) if name in backends else "" for name in names]
        gains = (figure(each.get(key), RATIO) for each in ratios)
        rows.append([*key, *cells, " or ".join(map(str, counts)), *gains])
    return rows


def engine_speedups(results: Record, *, decode_only: bool = False) -> dict[Key, float]:
    ratios = {}
    for key, backends in _samples(results, "workload").items():
        phases = {name: [*map(median, _seconds(runs))] for name, runs in backends.items()}
        seconds = {name: times[-1] if decode_only else sum(times) for name, times in phases.items()}
        stock = [time for name, time in seconds.items() if name not in (OURS, NO_ATTENTION)]
        if ratio := quotient(min(stock, default=None), seconds.get(OURS)):
            ratios[key] = ratio
    return ratios


def engine_modes(results: Record) -> list[str]:
    """As the engines themselves reported them."""
    return list(dict.fromkeys(run["mode"] for run in results["runs"] if "mode" in run))


def engine_findings(results: Record) -> list[str]:
    runs = results["runs"]
    lines = [f"Mode: {mode}." for mode in engine_modes(results)]
    timed = {(_engine(run), run.get("workload")) for run in runs}
    for planned in results["planned"]:
        if missing := [w for w in planned["workloads"] if (_engine(planned), w) not in timed]:
            lines.append(f"Not timed: {_engine(planned)} on {', '.join(missing)}.")
    lines += [
        f"{_engine(run)}: the decode of {run['workload']} includes a prefill, "
        "since its prompts were not in the prefix cache."
        for run in runs
        if run.get("uncached_tokens", 0) > MOST_UNCACHED
    ]
    return list(dict.fromkeys(lines)) + [f"FAILED: {line}" for line in failures(results)]


def host_report(results: Record, table: Table) -> str:
    notes = "Median microseconds, of the CPU unless marked GPU. The speed-up is over FA3."
    failed = [f"FAILED: {line}" for line in failures(results)]
    return _report(results, notes, table(host_rows(results)), failed)


def host_rows(results: Record) -> Rows:
    samples = _samples(results, "call")
    names = _backends(samples)
    rows = [["Model", "Cache", "Call", *(TITLES.get(name, name) for name in names), "Speed-up"]]
    for key, backends in samples.items():
        times = {name: median(run["us"] for run in runs) for name, runs in backends.items()}
        cells = [figure(times.get(name)) for name in names]
        rows.append([*key, *cells, figure(quotient(times.get(FA3), times.get(OURS)), RATIO)])
    return rows


def overrides(results: Record) -> list[str]:
    return [f"Run with --{key} {results[key]}." for key in ("config", "settings") if results[key]]


def _report(results: Record, notes: str, table: str, findings: Sequence[str]) -> str:
    listed = "\n".join(f"- {line}" for line in (*overrides(results), *findings))
    return f"{caption(results)}\n{notes}\n\n{table}\n\n{listed}".rstrip()


def _engine(run: Record) -> str:
    return f"{run['model']}, {run['cache']}, {run['backend']}"


def _samples(results: Record, label: str) -> dict[Key, dict[str, list[Record]]]:
    """The runs that have `label`, by key and then by backend."""
    samples: dict[Key, dict[str, list[Record]]] = {}
    for run in sorted(results["runs"], key=lambda run: (run["model"], run["cache"])):
        if label in run:
            backends = samples.setdefault((run["model"], run["cache"], run[label]), {})
            backends.setdefault(run["backend"], []).append(run)
    return samples


def _backends(samples: dict[Key, dict[str, list[Record]]]) -> list[str]:
    return list(dict.fromkeys(name for backends in samples.values() for name in backends))


def _seconds(runs: Sequence[Record]) -> list[list[float]]:
    return [[run[f"{phase}_seconds"] for run in runs] for phase in ("prefill", "decode")]


def _phases(runs: Sequence[Record]) -> str:
    def with_spread(seconds: list[float]) -> str:
        middle = median(seconds)
        spread = f" ({(max(seconds) - min(seconds)) / middle:.1%})" if len(seconds) > 1 else ""
        return f"{middle:.{3 if middle < 1 else 2}f}{spread}"

    return " + ".join(with_spread(seconds) for seconds in _seconds(runs) if any(seconds))
