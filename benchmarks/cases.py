"""What is measured: causal paged attention on one layer shape and one batch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from attn_backend.spec import FP8

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": FP8}
LONGEST_DECODE = 8  # query tokens of a request that still counts as decode or verify


@dataclass(frozen=True)
class Layer:
    q_heads: int
    kv_heads: int
    head_size: int
    sinks: bool = False
    window: int | None = None
    """Tokens that a query sees, itself included."""

    @property
    def reach(self) -> tuple[int, int]:
        """The causal mask as an inclusive (left, right) window."""
        return (-1 if self.window is None else self.window - 1, 0)

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    def first_key(self, position: int) -> int:
        """The oldest key that the query at `position` sees."""
        return 0 if self.window is None else max(0, position - self.window + 1)


class Request(NamedTuple):
    queries: int
    context: int
    """Tokens in the cache, the queries included."""

    @property
    def first_position(self) -> int:
        return self.context - self.queries


@dataclass(frozen=True)
class Case:
    name: str
    layer: Layer
    requests: tuple[Request, ...]
    kv: str
    """A key of DTYPES. The query has the cache's dtype."""
    page_size: int = 16

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.kv]

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == FP8 else self.dtype

    @property
    def tokens(self) -> int:
        return sum(request.queries for request in self.requests)

    @property
    def longest_query(self) -> int:
        return max(request.queries for request in self.requests)

    @property
    def longest_context(self) -> int:
        return max(request.context for request in self.requests)

    @property
    def group(self) -> str:
        if self.layer.window is not None:
            return "window"
        decodes = [request.queries <= LONGEST_DECODE for request in self.requests]
        if any(decodes) and not all(decodes):
            return "mixed"
        phase = "decode" if all(decodes) else "prefill"
        return f"{phase}, {'FP8' if self.dtype == FP8 else '16-bit'}"


def yardstick() -> list[Case]:
    """The 72 fixed cases, named model/batch/cache."""
    data = json.loads(Path(__file__).with_name("yardstick.json").read_text())
    return [
        Case(
            name="{model}/{batch}/{kv}".format(**entry),
            layer=Layer(**data["models"][entry["model"]]),
            requests=tuple(
                Request(queries, context)
                for count, queries, context in data["batches"][entry["batch"]]
                for _ in range(count)
            ),
            kv=entry["kv"],
        )
        for entry in data["cases"]
    ]


def matching(cases: Iterable[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases whose name matches any of the regular expressions; all if there are none."""
    return [case for case in cases if re.search("|".join(patterns), case.name)]
