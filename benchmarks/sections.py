"""The passages of the README and the manual that hold figures, drawn from result files."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from benchmarks import continuous_batching, summary
from benchmarks.backward import backward_rows, backward_shortfalls
from benchmarks.caches import format_rows
from benchmarks.costs.summary import cost_rows, cost_shortfalls
from benchmarks.indexer import indexer_rows
from benchmarks.llm import summary as llm
from benchmarks.llm.setup import ORDINARY_MODELS
from benchmarks.llm.workloads import WORKLOADS
from benchmarks.results import Record, caption
from benchmarks.small_calls import small_call_rows
from benchmarks.speedups import mean, speedups
from benchmarks.tables import RATIO, Rows, figure, markdown_table

CHART = "speedup.svg"
CACHE_SUITES = ("caches", "cache_accuracy")
LINE_WIDTH = 100
MISSING = "There are no results for this table. The command above measures them."

Suites = Mapping[str, Record]


def manual(suites: Suites) -> dict[str, str]:
    """By marker."""
    drawn = {name: _draw(name, suites[name]) if name in suites else MISSING for name in TABLES}
    return {"source": _source({n: each for n, each in suites.items() if n in TABLES})} | drawn


def caches(suites: Suites) -> dict[str, str]:
    """By marker."""
    speed, accuracy = (suites.get(name) for name in CACHE_SUITES)
    notes = [
        f"KL: {caption(accuracy)}" if accuracy else "KL has no published results.",
        f"Speed: {caption(speed)}" if speed else "Speed has not been measured.",
        *(summary.shortfalls(speed) if speed else ()),
    ]
    return {"formats": f"{_table(format_rows(speed, accuracy))}\n\n{_listed(notes)}"}


def readme(suites: Suites) -> dict[str, str]:
    """By marker."""
    ratios = speedups(suites["yardstick"]) if "yardstick" in suites else {}
    if not ratios:
        kernels = "The kernels have no published results."
    else:
        results = suites["yardstick"]
        planned = results["planned"]["yardstick"]
        count = planned if len(ratios) == planned else f"{len(ratios)} of {planned}"
        kernels = _wrapped(
            f"On an {results['card']}, one layer's attention averages "
            f"**{RATIO.format(mean(ratios.values()))}** the speed of the better of "
            f"FlashAttention-3 and vLLM's Triton kernel, over {count} cases that are called as an "
            f"engine calls them. The worst case is {RATIO.format(min(ratios.values()))}."
        )
        kernels += f"\n\n![Speed-up on each case](docs/{CHART})"
    return {"headline": f"{_engine_headline(suites.get('engine'))}\n\n{kernels}"}


def _engine_headline(results: Record | None) -> str:
    """The manual has the other models and caches."""
    ratios = llm.engine_speedups(results) if results else {}
    whole = {key: x for key, x in ratios.items() if key[0] in ORDINARY_MODELS and key[1] == "bf16"}
    if not results or not whole:
        return "The whole engine has no published results."
    decodes = llm.engine_speedups(results, decode_only=True)
    engines = list(dict.fromkeys(key[:2] for key in whole))

    def cell(key: llm.Key) -> str:
        return figure(whole.get(key), RATIO) + figure(decodes.get(key), f" ({RATIO})")

    def best(workload: str) -> float:
        return max(whole.get((*engine, workload), 0) for engine in engines)

    rows = [["Load", *(model for model, _ in engines)]] + [
        [WORKLOADS[name].about, *(cell((*engine, name)) for engine in engines)]
        for name in sorted(dict.fromkeys(key[2] for key in whole), key=best, reverse=True)
    ]
    lead = (
        f"A whole engine's speed over that with vLLM's own backend, on an {results['card']}. "
        "In brackets is decode's alone."
    )
    method = f"The weights are random. Mode: {'; '.join(llm.engine_modes(results))}."
    return "\n\n".join([_wrapped(lead), _table(rows), _wrapped(method)])


def _source(suites: Suites) -> str:
    origins: dict[str, list[str]] = {}
    for name, results in suites.items():
        for part, origin in results.get("origins", {name: caption(results)}).items():
            origins.setdefault(origin, []).append(part)
    if len(origins) < 2:
        return _wrapped(next(iter(origins), "`benchmarks/results/` holds no results."))
    return _listed(f"{', '.join(names)}: {origin}" for origin, names in origins.items())


def _draw(name: str, results: Record) -> str:
    return "\n\n".join(filter(None, TABLES[name](results)))


def _yardstick(results: Record) -> list[str]:
    findings = [*summary.shortfalls(results), *summary.losses(results), *summary.planning(results)]
    return [
        _table(summary.group_rows(results)) if results["cases"] else "",
        _listed(findings),
        f"![Speed-up on each case]({CHART})" if speedups(results) else "",
        _folded(results),
    ]


def _shared(results: Record) -> list[str]:
    findings = [*summary.shortfalls(results), *summary.losses(results), *summary.planning(results)]
    groups = _table(summary.group_rows(results)[:2]) if results["cases"] else ""
    return [groups, _listed(findings), _folded(results)]


def _every_case(results: Record) -> list[str]:
    return [_table(summary.case_rows(results)), _listed(summary.shortfalls(results))]


def _sharp(results: Record) -> list[str]:
    return [_table(summary.sharp_rows(results)), _listed(summary.shortfalls(results))]


def _sweep(results: Record) -> list[str]:
    findings = [*summary.shortfalls(results), *summary.losses(results)]
    return [_table(summary.group_rows(results)) if results["cases"] else "", _listed(findings)]


def _families(results: Record) -> list[str]:
    return [_table(summary.family_rows(results)), _listed(summary.shortfalls(results))]


def _engine(results: Record) -> list[str]:
    findings = [*llm.overrides(results), *llm.engine_findings(results)]
    return [_table(llm.engine_rows(results)), _listed(findings)]


def _host(results: Record) -> list[str]:
    findings = [*llm.overrides(results), *(f"FAILED: {line}" for line in llm.failures(results))]
    return [_table(llm.host_rows(results)), _listed(findings)]


def _backward(results: Record) -> list[str]:
    return [
        _table(backward_rows(results)),
        _table(small_call_rows(results)),
        _listed(backward_shortfalls(results)),
    ]


def _batching(results: Record) -> list[str]:
    return [continuous_batching.report(results, markdown_table)]


def _indexer(results: Record) -> list[str]:
    return [_table(indexer_rows(results))]


def _costs(results: Record) -> list[str]:
    return [_table(cost_rows(results)), _listed(cost_shortfalls(results))]


TABLES = {
    "yardstick": _yardstick,
    "shared": _shared,
    "trees": _shared,
    "sharp": _sharp,
    "sweep": _sweep,
    "mla": _every_case,
    "sparse": _every_case,
    "indexer": _indexer,
    "heads": _every_case,
    "families": _families,
    "engine": _engine,
    "batching": _batching,
    "host": _host,
    "backward": _backward,
    "costs": _costs,
}


def _folded(results: Record) -> str:
    table = _table(summary.case_rows(results))
    title = "<summary>Every case, in microseconds</summary>"
    return table and f"<details>{title}\n\n{table}\n\n</details>"


def _table(rows: Rows) -> str:
    return markdown_table(rows) if len(rows) > 1 else ""


def _listed(lines: Iterable[str]) -> str:
    return "\n".join(_wrapped(f"- {line}", indent="  ") for line in lines)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
