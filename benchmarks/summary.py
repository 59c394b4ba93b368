"""Tables and findings from the kernel benchmark's results."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from benchmarks.caches import speed_rows
from benchmarks.contenders import CHECKOUT, FORCED, OURS, UNSHARED
from benchmarks.method import Method
from benchmarks.results import Record, caption
from benchmarks.speedups import (
    PEER_NAMES,
    TARGETS,
    by_suite,
    contenders_in,
    failures,
    groups,
    limit_speedup,
    mean,
    speedup,
    speedups,
    valid,
)
from benchmarks.tables import RATIO, Rows, Table, figure, quotient

XQA_MARGIN = 1.05
CHECKOUT_MARGIN = 1.01
ERROR = "{:.4f}"


def kernel_report(results: Record, table: Table) -> str:
    notes = "Microseconds per call. The speed-up is over the better peer."
    if "method" in results:
        notes += f" Method: {Method(**results['method'])}."
    if any(row.get("recorded_xqa_us") for row in results["cases"].values()):
        notes += " XQA was recorded on another run."
    if "peers_from" in results:
        notes += f" The peers were timed on another run: {results['peers_from']}"
    parts = [f"{caption(results)}\n{notes}"]
    for suite, own in by_suite(results).items():
        if suite == "sharp":
            tables = [sharp_rows(own)]
        elif suite == "caches":
            tables = [case_rows(own), speed_rows(own)]
        else:
            tables = [case_rows(own), family_rows(own) if suite == "families" else group_rows(own)]
        if contenders_in(own, CHECKOUT):
            tables.append(checkout_rows(own))
        lines = [*shortfalls(own), *losses(own), *planning(own), *_regressions(own)]
        parts += [f"Suite: {suite}", *map(table, tables), "\n".join(f"- {x}" for x in lines)]
    return "\n\n".join(filter(None, parts))


def case_rows(results: Record) -> Rows:
    names = sorted(contenders_in(results), key=PEER_NAMES.__contains__)
    titles = [PEER_NAMES.get(name, name[0].upper() + name[1:]) for name in names]
    return [["Case", "Limit", *titles, "XQA", "Speed-up", "Our error", "FA3's"]] + [
        [
            name,
            figure(row["limit_us"]),
            *(_time_cell(row, contender) for contender in names),
            figure(row.get("recorded_xqa_us")),
            figure(speedup(row), RATIO),
            *(figure(valid(row, contender, "error"), ERROR) for contender in (OURS, "fa3")),
        ]
        for name, row in results["cases"].items()
    ]


def group_rows(results: Record) -> Rows:
    table = [["Group", "Cases", "Speed-up", "Worst", "Target", "Met", "Limit", "Ours/limit"]]
    # The targets are for the fixed cases, on the family that the card selects.
    aimed = results["suite"] in ("yardstick", "shared", "mla", "sparse") and not (
        results.get("kernel") or results.get("fp16")
    )
    for group, members in (groups(results) | {"all": results["cases"]}).items():
        rows = members.values()
        ratios = list(filter(None, map(speedup, rows)))
        achieved = mean(ratios)
        target = TARGETS.get(group) if aimed and achieved else None
        met = ""
        if target and achieved:
            met = "yes" if achieved >= target and len(ratios) == len(rows) else "NO"
        table.append(
            [
                group,
                _count(len(ratios), len(rows)),
                figure(achieved, RATIO),
                figure(min(ratios, default=None), RATIO),
                figure(target, RATIO),
                met,
                figure(mean(map(limit_speedup, rows)), RATIO),
                figure(mean(quotient(valid(row, OURS), row["limit_us"]) for row in rows), RATIO),
            ]
        )
    return table


def sharp_rows(results: Record) -> Rows:
    """Each time beside the same contender's on normal data. Names are logits/shape."""
    header = ["Ours", "Over normal", "FA3", "Over normal", "Speed-up", "Our error", "FA3's"]
    table = [["Case", "Logits", *header]]
    for name, row in results["cases"].items():
        logits, _, shape = name.partition("/")
        normal = results["cases"].get(f"normal/{shape}", {"contenders": {}})
        cells = [shape if row is normal or not normal["contenders"] else "", logits]
        for contender in (OURS, "fa3"):
            slowdown = quotient(valid(row, contender), valid(normal, contender))
            cells += [_time_cell(row, contender), "" if row is normal else figure(slowdown, RATIO)]
        errors = (figure(valid(row, contender, "error"), ERROR) for contender in (OURS, "fa3"))
        table.append([*cells, figure(speedup(row), RATIO), *errors])
    return table


def family_rows(results: Record) -> Rows:
    members = groups(results)
    table = [["Family", "Cases", "Speed-up", "Worst", *(name.split(",")[0] for name in members)]]
    for name in contenders_in(results, FORCED):
        ratios = speedups(results, name).values()
        by_group = (mean(speedup(row, name) for row in rows.values()) for rows in members.values())
        means = [mean(ratios), min(ratios, default=None), *by_group]
        count = _count(len(ratios), len(results["cases"]))
        table.append([name.removeprefix(FORCED), count, *(figure(x, RATIO) for x in means)])
    return table


def checkout_rows(results: Record) -> Rows:
    """Our time over each other checkout's: above 1, we are slower."""
    table = [["Our time over", "Group", "Cases", "Ratio", "Highest", "In"]]
    for name in contenders_in(results, CHECKOUT):
        for group, rows in (groups(results) | {"all": results["cases"]}).items():
            if ratios := _over_checkout(rows, name):
                worst = max(ratios, key=ratios.__getitem__)
                figures = (f"{ratio:.4f}" for ratio in (mean(ratios.values()), ratios[worst]))
                count = _count(len(ratios), len(rows))
                table.append([name.removeprefix(CHECKOUT), group, count, *figures, worst])
    return table


def shortfalls(results: Record) -> list[str]:
    """What keeps a suite's results from being whole."""
    lines = [f"FAILED: {line.splitlines()[0][:200]}" for line in failures(results)]
    ran = sum(bool(row["contenders"]) for row in results["cases"].values())
    if ran < (planned := results.get("planned", {}).get(results["suite"], 0)):
        lines.insert(0, f"Only {ran} of {planned} cases ran.")
    return lines


def losses(results: Record) -> list[str]:
    lines = []
    if ratios := speedups(results):
        worst = min(ratios, key=ratios.__getitem__)
        lost = [name for name, ratio in ratios.items() if round(ratio, 2) < 1]
        lines += [f"Worst case: {_listed(ratios, [worst])}.", f"Losses: {_listed(ratios, lost)}."]
    to_unshared = {
        name: ratio
        for name, row in results["cases"].items()
        if (ratio := quotient(valid(row, UNSHARED), valid(row, OURS)))
    }
    if to_unshared:
        least = min(to_unshared, key=to_unshared.__getitem__)
        lines.append(
            f"Over ours with sharing off: {RATIO.format(mean(to_unshared.values()))} on average, "
            f"and least on {_listed(to_unshared, [least])}."
        )
    to_xqa = {
        name: ratio
        for name, row in results["cases"].items()
        if (ratio := quotient(valid(row, OURS), row.get("recorded_xqa_us")))
    }
    if to_xqa:
        slower = [name for name, ratio in to_xqa.items() if ratio > XQA_MARGIN]
        lines.append(f"Over {XQA_MARGIN}x XQA's recorded time: {_listed(to_xqa, slower)}.")
    return lines


def planning(results: Record) -> list[str]:
    rows, lines = results["cases"].values(), []
    families = {row["contenders"].get(OURS, {}).get("setting") for row in rows}
    if families - {None}:
        lines.append(f"Our kernel family: {', '.join(sorted(filter(None, families)))}.")
    for contender in (OURS, "fa3", *contenders_in(results, CHECKOUT)):
        planned = [row for row in rows if valid(row, contender, "plan_host_us")]
        if planned:
            device = [row["contenders"][contender]["plan_device_us"] for row in planned]
            host = [row["contenders"][contender]["plan_host_us"] for row in planned]
            lines.append(
                f"Planning a step, {PEER_NAMES.get(contender, contender)}: median "
                f"{median(device):.1f} µs on the device (at most {max(device):.1f}) "
                f"and {median(host):.1f} µs on the host."
            )
    return lines


def _regressions(results: Record) -> list[str]:
    lines = []
    for name in contenders_in(results, CHECKOUT):
        means = {g: mean(_over_checkout(r, name).values()) for g, r in groups(results).items()}
        slower = [
            f"{group} ({'not compared' if ratio is None else f'{ratio:.4f}'})"
            for group, ratio in means.items()
            if ratio is None or ratio > CHECKOUT_MARGIN
        ]
        lines.append(
            f"Groups over {CHECKOUT_MARGIN - 1:.0%} slower than {name.removeprefix(CHECKOUT)}: "
            f"{'; '.join(slower) or 'none'}."
        )
    return lines


def _over_checkout(rows: dict[str, Record], checkout: str) -> dict[str, float]:
    ratios = {name: quotient(valid(row, OURS), valid(row, checkout)) for name, row in rows.items()}
    return {name: ratio for name, ratio in ratios.items() if ratio}


def _time_cell(row: Record, contender: str) -> str:
    entry = row["contenders"].get(contender, {})
    if "failure" in entry:
        return f"FAILED {figure(entry.get('us'))}".rstrip()
    return figure(entry.get("us"))


def _count(counted: int, cases: int) -> str:
    return f"{counted} of {cases}" if 0 < counted < cases else str(cases)


def _listed(ratios: dict[str, float], names: Sequence[str]) -> str:
    return ", ".join(f"{name} ({RATIO.format(ratios[name])})" for name in names) or "none"
