"""A kernel's source: a file of `csrc`, and the generated header that configures it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

CSRC = Path(__file__).parent.parent / "csrc"


@dataclass(frozen=True)
class Source:
    entry: str
    """Such as "sm90/prefill": a file of `csrc/kernels`, which defines `symbol`."""
    config: str = ""
    """The text of `config.cuh`."""

    @property
    def file(self) -> str:
        return f"kernels/{self.entry}.cu"

    @property
    def symbol(self) -> str:
        return f"attn_backend_{self.entry.replace('/', '_')}"


def config_header(**settings: str | int | bool) -> str:
    """Declare each string as a type, and each number as a constant: `head_size` as `kHeadSize`."""
    lines = ["#pragma once", '#include "ptx/types.cuh"']
    for name, value in settings.items():
        camel = name.title().replace("_", "")
        if isinstance(value, str):
            lines.append(f"using {camel} = {value};")
        else:
            lines.append(f"constexpr {type(value).__name__} k{camel} = {str(value).lower()};")
    return "\n".join(lines) + "\n"


@cache
def files() -> Mapping[str, str]:
    """All of `csrc`, by the name that includes it. Read once, so that it matches the digest."""
    paths = sorted(path for path in CSRC.rglob("*") if path.suffix in (".cu", ".cuh"))
    return {path.relative_to(CSRC).as_posix(): path.read_text("utf-8") for path in paths}


@cache
def digest(file: str) -> str:
    """Of `file` and all that it includes, so that a change to one kernel keeps the others."""
    text = files()[file]
    included = [name for name in re.findall(r'#include "(.+)"', text) if name != "config.cuh"]
    return hashlib.sha256(repr((text, *map(digest, included))).encode()).hexdigest()
