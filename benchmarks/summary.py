"""Speed-ups, group means and losses from the kernel benchmark's results."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import geometric_mean, median

from benchmarks import mla
from benchmarks.results import Record, caption
from benchmarks.tables import RATIO, Rows, Table, figure, quotient

PEERS = {"fa3": "FA3", "triton": "Triton", "flashmla": "FlashMLA"}
TARGETS = {
    "window": 1.8,
    "mixed": 1.7,
    "prefill, FP8": 1.55,
    "decode, FP8": 1.4,
    "prefill, 16-bit": 1.2,
    "decode, 16-bit": 1.2,
    mla.EXTEND_FP8: 1.3,
    mla.PREFILL_FP8: 1.2,
    mla.DECODE: 1.0,
    mla.EXPANDED: 0.9,
}
"""Geometric mean of the speed-up that each group of fixed cases aims for."""
FLOORS = {"yardstick": 0.98, "sweep": 0.9, "mla": 0.9, "heads": 0.9}
XQA_MARGIN = 1.05


def valid(row: Record, contender: str, key: str = "us") -> float | None:
    """A contender's figure, unless it did not run, failed or gave a wrong output."""
    entry = row["contenders"].get(contender, {})
    return None if "failure" in entry else entry.get(key)


def better_peer_us(row: Record) -> float | None:
    return min(filter(None, (valid(row, peer) for peer in PEERS)), default=None)


def speedup(row: Record) -> float | None:
    return quotient(better_peer_us(row), valid(row, "ours"))


def limit_speedup(row: Record) -> float | None:
    return quotient(better_peer_us(row), row["limit_us"])


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return geometric_mean(known) if known else None


def groups(results: Record) -> dict[str, dict[str, Record]]:
    """The rows of each group that has any, by case name."""
    rows = results["cases"].items()
    members = {group: {n: row for n, row in rows if row["group"] == group} for group in TARGETS}
    return {group: found for group, found in members.items() if found}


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
    return found + ([f"the run stopped in {results['running']}"] if "running" in results else [])


def with_peers_from(results: Record, earlier: Record) -> Record:
    """`results` with the peers of an earlier run in place of its own."""
    rows = {}
    for name, row in results["cases"].items():
        theirs = earlier["cases"].get(name, {}).get("contenders", {})
        peers = {peer: theirs[peer] for peer in PEERS if peer in theirs}
        rows[name] = row | {"contenders": row["contenders"] | peers}
    return results | {"cases": rows, "peers_from": caption(earlier)}


def kernel_report(results: Record, table: Table) -> str:
    notes = "Microseconds per call. The speed-up is over the better peer."
    if any(row["recorded_xqa_us"] for row in results["cases"].values()):
        notes += " XQA was recorded on another run."
    if "peers_from" in results:
        notes += f" The peers were timed on another run: {results['peers_from']}"
    parts = [f"{caption(results)}\n{notes}", table(_case_rows(results))]
    parts += [table(_group_rows(results)), "\n".join(f"- {line}" for line in _findings(results))]
    return "\n\n".join(parts)


def _time_cell(row: Record, contender: str) -> str:
    entry = row["contenders"].get(contender, {})
    if "failure" in entry:
        return f"FAILED {figure(entry.get('us'))}".rstrip()
    return figure(entry.get("us"))


def _case_rows(results: Record) -> Rows:
    latent = results["suite"] == "mla"
    peers = ("fa3", "flashmla" if latent else "triton")
    recorded = {} if latent else {"XQA": "recorded_xqa_us"}
    times = ["Limit", "Ours", *(PEERS[peer] for peer in peers), *recorded]
    header = ["Case", *times, "Speed-up", "Error", "FA3's"]
    return [header] + [
        [
            name,
            figure(row["limit_us"]),
            *(_time_cell(row, contender) for contender in ("ours", *peers)),
            *(figure(row[key]) for key in recorded.values()),
            figure(speedup(row), RATIO),
            *(figure(valid(row, contender, "error"), "{:.4f}") for contender in ("ours", "fa3")),
        ]
        for name, row in results["cases"].items()
    ]


def _group_rows(results: Record) -> Rows:
    table = [["Group", "Cases", "Speed-up", "Worst", "Target", "Met", "Limit", "Ours/limit"]]
    # The targets are for the fixed cases, on the family that the card selects.
    aimed = results["suite"] in ("yardstick", "mla") and not (
        results.get("kernel") or results.get("fp16")
    )
    for group, members in (groups(results) | {"all": results["cases"]}).items():
        rows = members.values()
        speedups = list(filter(None, map(speedup, rows)))
        achieved = mean(speedups)
        target = TARGETS.get(group) if aimed else None
        met = ""
        if target and achieved:
            met = "yes" if achieved >= target and len(speedups) == len(rows) else "NO"
        table.append(
            [
                group,
                f"{len(speedups)} of {len(rows)}"
                if 0 < len(speedups) < len(rows)
                else str(len(rows)),
                figure(achieved, RATIO),
                figure(min(speedups, default=None), RATIO),
                figure(target, RATIO),
                met,
                figure(mean(map(limit_speedup, rows)), RATIO),
                figure(mean(quotient(valid(row, "ours"), row["limit_us"]) for row in rows), RATIO),
            ]
        )
    return table


def _findings(results: Record) -> list[str]:
    rows, floor = results["cases"], FLOORS[results["suite"]]
    lines = []
    speedups = {name: ratio for name, row in rows.items() if (ratio := speedup(row))}
    if speedups:
        worst = min(speedups, key=speedups.__getitem__)
        lines.append(f"Worst case: {_listed({worst: speedups[worst]})}.")
        lines.append(
            f"Under {floor}x: {_listed({n: r for n, r in speedups.items() if r < floor})}."
        )
    to_xqa = {
        name: ratio
        for name, row in rows.items()
        if (ratio := quotient(valid(row, "ours"), row["recorded_xqa_us"]))
    }
    if to_xqa:
        slower = {name: ratio for name, ratio in to_xqa.items() if ratio > XQA_MARGIN}
        lines.append(f"Over {XQA_MARGIN}x XQA's recorded time: {_listed(slower)}.")
    families = {row["contenders"].get("ours", {}).get("setting") for row in rows.values()}
    if families - {None}:
        lines.append(f"Our kernel family: {', '.join(sorted(filter(None, families)))}.")
    for contender in ("ours", "fa3"):
        planned = [row for row in rows.values() if valid(row, contender, "plan_host_us")]
        if planned:
            device = [row["contenders"][contender]["plan_device_us"] for row in planned]
            host = [row["contenders"][contender]["plan_host_us"] for row in planned]
            lines.append(
                f"Planning a step, {contender}: median {median(device):.1f} us on the device "
                f"(at most {max(device):.1f}) and {median(host):.1f} us on the host."
            )
    return lines + [f"FAILED: {line.splitlines()[0][:200]}" for line in failures(results)]


def _listed(ratios: dict[str, float]) -> str:
    return ", ".join(f"{name} ({RATIO.format(ratio)})" for name, ratio in ratios.items()) or "none"
