"""Tables for a terminal and for Markdown. The first row is the header."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

Rows = Sequence[Sequence[str]]
Table = Callable[[Rows], str]
RATIO = "{:.2f}x"


def plain_table(rows: Rows) -> str:
    rows = _without_empty_columns(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        " ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def markdown_table(rows: Rows) -> str:
    header, *body = _without_empty_columns(rows)
    rule = ["--:" if _holds_figures(column) else "---" for column in zip(*body, strict=True)]
    rule = rule or ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])


def figure(value: float | None, form: str = "") -> str:
    """Empty for None. Without a `form`, one decimal below 100 and none above."""
    if value is None:
        return ""
    return (form or ("{:.1f}" if value < 100 else "{:,.0f}")).format(value)


def quotient(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def _holds_figures(column: Sequence[str]) -> bool:
    """A number with a word after it, as in "16 requests", is text."""
    return all(re.match(r"-?\d(?![\d,]* [a-z])|FAILED", cell) for cell in column if cell)


def _without_empty_columns(rows: Rows) -> Rows:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or len(rows) == 1]
    return list(zip(*columns, strict=True))
