"""A chart of the speed-up on each case, one panel per group."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.results import Record, caption
from benchmarks.speedups import groups, limit_speedup, mean, speedup
from benchmarks.tables import RATIO

WIN, LOSS, LIMIT = "#2b7bba", "#d1495b", "#555555"
ROW_INCHES = 0.2
TITLE_ROWS = 3  # the height of a panel's title and axis, in rows
SMALL_SVG = {"svg.fonttype": "none", "svg.hashsalt": "speedup"}  # text as text, and the same ids
FONT = {"font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans"]}


def fingerprint(results: Record) -> str:
    """Of what a chart shows. An SVG holds it, since its bytes change with matplotlib's version."""
    rows = results["cases"].items()
    shown = [(name, row["group"], speedup(row), limit_speedup(row)) for name, row in rows]
    return hashlib.sha256(repr((caption(results), shown)).encode()).hexdigest()[:16]


@rc_context(SMALL_SVG | FONT)
def draw(results: Record, path: Path) -> None:
    """The format follows the suffix of `path`: .svg, .png or .pdf."""
    columns: list[list[tuple[str, dict[str, Record]]]] = [[], []]
    heights = [0, 0]
    for group, rows in sorted(groups(results).items(), key=lambda item: -len(item[1])):
        shorter = heights.index(min(heights))
        columns[shorter].append((group, rows))
        heights[shorter] += len(rows) + TITLE_ROWS
    columns = [column for column in columns if column]
    ratios = [r for row in results["cases"].values() for r in (speedup(row), limit_speedup(row))]
    widest = 1.1 * max(filter(None, ratios), default=1.0)

    figure = Figure(figsize=(13, 1 + ROW_INCHES * max(heights)), layout="constrained")
    halves = figure.subfigures(1, len(columns), squeeze=False)[0]
    for half, column in zip(halves, columns, strict=True):
        sizes = [len(rows) + 0.2 for _, rows in column]
        panels = half.subplots(len(column), squeeze=False, height_ratios=sizes)[:, 0]
        for axes, (group, rows) in zip(panels, column, strict=True):
            _panel(axes, group, rows, widest)
    figure.suptitle(f"Speed-up over {_baseline(results)}\n{caption(results)}", fontsize=11)
    legend = [
        Patch(color=WIN, label="faster"),
        Patch(color=LOSS, label="slower"),
        Line2D([], [], color=LIMIT, marker="|", linestyle="", label="physical limit"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"Date": None, "Identifier": fingerprint(results)} if path.suffix == ".svg" else None
    figure.savefig(path, dpi=110, metadata=metadata)


def _baseline(results: Record) -> str:
    names = {"fa3": "FlashAttention-3", "triton": "vLLM's Triton kernel", "flashmla": "FlashMLA"}
    rows = results["cases"].values()
    peers = [names[peer] for peer in names if any(peer in row["contenders"] for row in rows)]
    return ("the better of " if len(peers) > 1 else "") + " and ".join(peers)


def _panel(axes: Axes, group: str, rows: dict[str, Record], widest: float) -> None:
    limits = [limit_speedup(row) or math.nan for row in rows.values()]
    axes.plot(limits, range(len(rows)), marker="|", linestyle="", color=LIMIT)
    for place, row in enumerate(rows.values()):
        ratio = speedup(row)
        if ratio:
            axes.barh(place, ratio, height=0.75, color=WIN if ratio >= 1 else LOSS)
        label = RATIO.format(ratio) if ratio else "no result"
        axes.text(widest, place, label, ha="right", va="center", fontsize=8)
    average = mean(map(speedup, rows.values()))
    title = f"{group}: geometric mean {RATIO.format(average)}" if average else group
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(0, widest), ylim=(len(rows) - 0.4, -0.6))
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right"]].set_visible(False)
