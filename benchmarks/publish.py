"""Draw the README's and the manual's figures, and the chart, from benchmarks/results/."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import chart, sections
from benchmarks.contenders import CHECKOUT
from benchmarks.method import AS_AN_ENGINE
from benchmarks.results import Record, caption, load
from benchmarks.speedups import by_suite, speedups
from benchmarks.suites import SUITES

ROOT = Path(__file__).parent.parent
PAGES = {
    "README.md": sections.readme,
    "docs/performance.md": sections.manual,
    "docs/caches.md": sections.caches,
}


def read_suites(folder: Path) -> dict[str, Record]:
    """By suite. Models whose engines were timed apart share a table."""
    suites: dict[str, Record] = {}
    for path in sorted(folder.glob("*.json")):
        for name, results in by_suite(load(path)).items():
            if name not in (*sections.TABLES, *sections.CACHE_SUITES):
                raise ValueError(f"{path.name} holds {name} results, which have no table")
            if name in SUITES:
                results = _publishable(results, path)
            if name == "engine":
                results["origins"] = {run["model"]: caption(results) for run in results["runs"]}
            if earlier := suites.get(name):
                if name != "engine" or not _share_a_table(earlier, results):
                    raise ValueError(f"{path.name} and another file hold {name} results; keep one")
                results |= {key: earlier[key] + results[key] for key in ("planned", "runs")}
                results["origins"] = earlier["origins"] | results["origins"]
            suites[name] = results
    return suites


def _share_a_table(earlier: Record, results: Record) -> bool:
    """A model's rivals must come from one commit."""
    origins = earlier["origins"]
    return all(earlier[key] == results[key] for key in ("card", "config", "settings")) and all(
        origins.get(model, origin) == origin for model, origin in results["origins"].items()
    )


def _publishable(results: Record, path: Path) -> Record:
    """Without other checkouts, and counted against the whole suite."""
    if results.get("method") != asdict(AS_AN_ENGINE) or results["kernel"] or results["fp16"]:
        raise ValueError(
            f"{path.name} was not timed by the default method, which the docs describe"
        )
    suite = results["suite"]
    rows = {}
    for name, row in results["cases"].items():
        kept = {c: entry for c, entry in row["contenders"].items() if not c.startswith(CHECKOUT)}
        rows[name] = row | {"contenders": kept}
    planned = max(results["planned"][suite], len(SUITES[suite].cases()))
    return results | {"cases": rows, "planned": {suite: planned}}


def filled(page: str, passages: Mapping[str, str]) -> str:
    """`page` with each passage between its markers."""
    for name, passage in passages.items():
        opening, closing = f"<!-- results: {name} -->", f"<!-- end: {name} -->"
        found = re.search(f"{opening}.*?{closing}", page, re.DOTALL)
        if found is None:
            raise ValueError(f"a page lacks the markers {opening} and {closing}")
        page = page.replace(found[0], f"{opening}\n{passage}\n\n{closing}")
    return page


def publish(root: Path, write: bool) -> list[Path]:
    """The files that disagree with the results. With `write`, they are brought up to date."""
    suites = read_suites(root / "benchmarks/results")
    pages = {root / name: draw(suites) for name, draw in PAGES.items()}
    texts = {path: filled(path.read_text("utf-8"), passages) for path, passages in pages.items()}
    stale = [path for path, text in texts.items() if text != path.read_text("utf-8")]
    for path in stale if write else ():
        path.write_text(texts[path], "utf-8")

    picture, results = root / "docs" / sections.CHART, suites.get("yardstick")
    if results and speedups(results):
        if not picture.exists() or chart.fingerprint(results) not in picture.read_text("utf-8"):
            stale.append(picture)
            if write:
                chart.draw(results, picture)
    elif picture.exists():
        stale.append(picture)
        if write:
            picture.unlink()
    return stale


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    options = parser.parse_args(arguments)
    try:
        stale = publish(ROOT, write=not options.check)
    except ValueError as error:
        parser.error(str(error))
    for path in stale:
        print("Stale:" if options.check else "Updated", path.relative_to(ROOT))
    return int(options.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
