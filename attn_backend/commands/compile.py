"""`attn-backend compile`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from attn_backend.jit.nvrtc import CompileError
from attn_backend.kernels.precompile import TARGETS, compile_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, choices=TARGETS, help="the target")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write")


def run(arch: str, out: Path) -> int:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        print(f"--out must name a directory that can be written: {error}", file=sys.stderr)
        return 1
    try:
        print(*compile_all(arch, out), sep="\n")
    except CompileError as error:
        print(error, file=sys.stderr)
        return 1
    return 0
