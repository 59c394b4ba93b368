"""Read the kernel benchmark's results: valid times, speed-ups, groups and failures."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import geometric_mean

from benchmarks import mla
from benchmarks.cases import SHARED
from benchmarks.results import Record, caption
from benchmarks.tables import quotient

PEER_NAMES = {"fa3": "FA3", "triton": "Triton", "flashmla": "FlashMLA"}
TARGETS = {
    "window": 1.8,
    "mixed": 1.7,
    "prefill, FP8": 1.55,
    "decode, FP8": 1.4,
    "prefill, 16-bit": 1.2,
    "decode, 16-bit": 1.2,
    SHARED: 4.0,
    mla.EXTEND_FP8: 1.3,
    mla.PREFILL_FP8: 1.2,
    mla.DECODE: 1.05,
    mla.LONG_DECODE: 1.0,
    mla.EXPANDED: 0.9,
    mla.SPARSE_DECODE: 1.6,
    mla.SPARSE_PREFILL: 1.0,
}
"""Geometric mean of the speed-up that each group of fixed cases aims for."""


def valid(row: Record, contender: str, key: str = "us") -> float | None:
    """A contender's figure, unless it did not run, failed or gave a wrong output."""
    entry = row["contenders"].get(contender, {})
    return None if "failure" in entry else entry.get(key)


def better_peer_us(row: Record) -> float | None:
    return min(filter(None, (valid(row, peer) for peer in PEER_NAMES)), default=None)


def speedup(row: Record, contender: str = "ours") -> float | None:
    return quotient(better_peer_us(row), valid(row, contender))


def speedups(results: Record, contender: str = "ours") -> dict[str, float]:
    """By case name, for the cases that have one."""
    rows = results["cases"].items()
    return {name: ratio for name, row in rows if (ratio := speedup(row, contender))}


def limit_speedup(row: Record) -> float | None:
    return quotient(better_peer_us(row), row["limit_us"])


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return geometric_mean(known) if known else None


def by_suite(results: Record) -> dict[str, Record]:
    """One run's results, as if each of its suites had run alone."""
    if results["suite"] != "kernels":
        return {results["suite"]: results}
    rows = results["cases"].items()
    return {
        suite: results | {"suite": suite, "cases": {n: r for n, r in rows if r["suite"] == suite}}
        for suite in results["planned"]
    }


def groups(results: Record) -> dict[str, dict[str, Record]]:
    """The rows of each group that has any, by case name."""
    rows = results["cases"].items()
    members = {group: {n: row for n, row in rows if row["group"] == group} for group in TARGETS}
    return {group: found for group, found in members.items() if found}


def contenders_in(results: Record, prefix: str = "") -> list[str]:
    names = (name for row in results["cases"].values() for name in row["contenders"])
    return [name for name in dict.fromkeys(names) if name.startswith(prefix)]


def failures(results: Record) -> list[str]:
    """Every contender, and every setting of one, that failed or gave a wrong output."""
    found = [
        f"{name}, {contender} {tried.get('setting', '')}".rstrip() + f": {tried[key]}"
        for name, row in results["cases"].items()
        for contender, entry in row["contenders"].items()
        for tried in (entry, *entry.get("other_settings", ()))
        for key in ("failure", "plan_failure")
        if key in tried
    ]
    if results.get("running") in results["cases"]:
        found.append(f"the run stopped in {results['running']}")
    return found


def with_peers_from(results: Record, earlier: Record) -> Record:
    """`results` with the peers of an earlier run in place of its own."""
    rows = {}
    for name, row in results["cases"].items():
        theirs = earlier["cases"].get(name, {}).get("contenders", {})
        peers = {peer: theirs[peer] for peer in PEER_NAMES if peer in theirs}
        rows[name] = row | {"contenders": row["contenders"] | peers}
    return results | {"cases": rows, "peers_from": caption(earlier)}
