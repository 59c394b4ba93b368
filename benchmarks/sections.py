"""The passages of the README and the manual that hold figures, drawn from result files."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from benchmarks import summary
from benchmarks.backward import backward_rows, backward_shortfalls
from benchmarks.caches import format_rows
from benchmarks.costs.summary import cost_rows, cost_shortfalls
from benchmarks.indexer import indexer_rows
from benchmarks.llm import summary as llm
from benchmarks.results import Record, caption
from benchmarks.small_calls import small_call_rows
from benchmarks.speedups import mean, speedups
from benchmarks.tables import RATIO, Rows, markdown_table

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
    return {"headline": f"{kernels}\n\n{_engine_headline(suites.get('engine'))}"}


def _engine_headline(results: Record | None) -> str:
    engines: dict[str, dict[str, float]] = {}
    for (model, cache, workload), ratio in (
        llm.engine_speedups(results) if results else {}
    ).items():
        name = model if cache == "bf16" else f"{model} with an {cache.upper()} cache"
        engines.setdefault(name, {})[workload] = ratio
    if not results or not engines:
        return "The whole engine has no published results."
    ranges = []
    for name, ratios in engines.items():
        ends = dict.fromkeys(end(ratios, key=ratios.__getitem__) for end in (min, max))
        span = " to ".join(f"{RATIO.format(ratios[end])} (`{end}`)" for end in ends)
        ranges.append(f"{span} on {name}")
    return _wrapped(
        f"Against vLLM's own backend, a whole engine's speed is {', and '.join(ranges)}. "
        f"The weights are random. Mode: {'; '.join(llm.engine_modes(results))}."
    )


def _source(suites: Suites) -> str:
    origins: dict[str, list[str]] = {}
    for name, results in suites.items():
        origins.setdefault(caption(results), []).append(name)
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
