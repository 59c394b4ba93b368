"""Result files: JSON that says where it was measured, and is whole after every write."""

from __future__ import annotations

import argparse
import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def add_result_options(parser: argparse.ArgumentParser, default_name: str) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("build", default_name), help="JSON file (%(default)s)"
    )
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")


def provenance(commit: str | None) -> Record:
    """Needs no CUDA context, so the card is left for whoever has one to add."""
    versions = {name: _version(name) for name in ("torch", "triton", "vllm")}
    return {
        "commit": commit or _git_commit(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **versions},
    }


def caption(results: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results.get('card', 'Unknown card')}; commit {results['commit']}; {versions}."


def save(results: Record, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".part")
    partial.write_text(_compact(results))
    partial.replace(path)


def load(path: Path) -> Record:
    return dict(json.loads(path.read_bytes()))


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def _compact(results: Record) -> str:
    """Five significant digits, and a line for each case or run, so that a diff can be read."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    dump = json.JSONEncoder(separators=(",", ":")).encode

    def lines(key: str, value: Any) -> str:
        if key == "cases":
            return "{\n" + ",\n".join(f"{dump(n)}:{dump(row)}" for n, row in value.items()) + "\n}"
        return "[\n" + ",\n".join(map(dump, value)) + "\n]" if key == "runs" else dump(value)

    return "{\n" + ",\n".join(f"{dump(k)}:{lines(k, v)}" for k, v in rounded.items()) + "\n}\n"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def _git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        described = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return described.stdout.strip()
