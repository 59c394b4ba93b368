"""Pack a kernel's parameter struct by reading its one definition, in C++."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from functools import cache
from operator import itemgetter

from attn_backend.jit.source import files

_CODES = {"int": "i", "u32": "I", "i64": "q", "float": "f"}


class Layout:
    """A flat struct of pointers and scalars, one member to a statement."""

    def __init__(self, file: str, name: str) -> None:
        text = re.sub(r"//.*", "", files()[file])
        body = text.split(f"struct {name} {{")[1].split("};")[0]
        members = [statement.rsplit(maxsplit=1) for statement in body.split(";")[:-1]]
        self.fields = tuple(field for _, field in members)
        codes = ["P" if "*" in kind else _CODES[kind.strip()] for kind, _ in members]
        self._struct = struct.Struct("".join(codes) + "0P")
        self._values = itemgetter(*self.fields)
        self.size = self._struct.size

    def pack(self, values: Mapping[str, float]) -> bytes:
        return self._struct.pack(*self._values(values))


layout = cache(Layout)
