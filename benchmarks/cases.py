"""What is measured: attention on one layer shape and one batch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from attn_backend.kv import DS_MLA, KV_FORMATS, formats_of
from attn_backend.spec import FP8

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": FP8}
PAGE_SIZE = 64  # vLLM's default
LONGEST_DECODE = 8  # query tokens of a request that still counts as decode or verify
SHARED = "shared prefixes"


@dataclass(frozen=True)
class Layer:
    q_heads: int
    kv_heads: int
    head_size: int
    sinks: bool = False
    window: int | None = None
    """Tokens that a query sees, itself included."""
    causal: bool = True
    head_size_v: int | None = None
    """Where it is not K's."""
    latent: bool = False
    """Whether V is K's leading columns, as in MLA's cache."""
    top_k: int | None = None
    """Where each query attends to only so many of the keys up to its own, drawn at random."""

    @property
    def value_size(self) -> int:
        return self.head_size_v or self.head_size

    @property
    def stored_size(self) -> int:
        """Columns that one head of a cached token takes."""
        return self.head_size if self.latent else self.head_size + self.value_size

    @property
    def reach(self) -> tuple[int, int]:
        """The mask as an inclusive (left, right) window."""
        right = 0 if self.causal and not self.top_k else -1
        return (-1 if self.window is None else self.window - 1, right)

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    def first_key(self, position: int) -> int:
        """The oldest key that the query at `position` sees."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def end_key(self, position: int, context: int) -> int:
        """One past the newest."""
        return position + 1 if self.causal else context

    def split(self, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V, as views of rows of `stored_size`."""
        k = stored[..., : self.head_size]
        return k, k[..., : self.value_size] if self.latent else stored[..., self.head_size :]


class Request(NamedTuple):
    queries: int
    context: int
    """Tokens in the cache, the queries included."""
    prefixes: tuple[tuple[int, int], ...] = ()
    """The (name, end) of each stretch of its keys that others hold too, from the first on."""

    @property
    def first_position(self) -> int:
        return self.context - self.queries


@dataclass(frozen=True)
class Case:
    name: str
    layer: Layer
    requests: tuple[Request, ...]
    kv: str
    """A key of DTYPES, which is then the query's dtype too, or a cache for bf16 queries."""
    page_size: int | None = PAGE_SIZE
    """None for packed keys."""
    lse: bool = False
    listed_under: str | None = None
    """A group other than the one that its batch suggests."""
    bf16_peers: bool = False
    """Whether FA3 may also take these FP8 values in bf16."""
    kernel: str | None = None
    """The family that ours is forced to."""
    share_prefixes: bool = True
    """Whether our plan looks for shared prefixes, as an engine's does."""
    logits: str = "normal"
    """Or "q-times-10", "q-times-30", or "falling" for logits that fall by 0.1 a key."""
    suite: str = "yardstick"

    @property
    def dtype(self) -> torch.dtype:
        """Of the query."""
        return DTYPES.get(self.kv, torch.bfloat16)

    @property
    def kv_format(self) -> str | None:
        return self.kv if self.kv in (*KV_FORMATS, DS_MLA) else None

    @property
    def kv_dtype(self) -> torch.dtype:
        if self.kv_format:
            return torch.uint8
        return {"fp8_e4m3": FP8, "fp8_e5m2": torch.float8_e5m2}.get(self.kv, self.dtype)

    @property
    def token_bytes(self) -> int:
        """Of one KV head."""
        if not self.kv_format:
            return self.layer.stored_size * self.kv_dtype.itemsize
        keys, values = formats_of(self.kv_dtype, self.kv)
        return keys.row_bytes(self.layer.head_size) + values.row_bytes(self.layer.value_size)

    def split(self, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V, as views of whole rows."""
        if not self.kv_format:
            return self.layer.split(stored)
        if self.kv == DS_MLA:
            return stored, stored
        key_bytes = KV_FORMATS[self.kv][0].row_bytes(self.layer.head_size)
        return stored[..., :key_bytes], stored[..., key_bytes:]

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
    def phase(self) -> str:
        decodes = [request.queries <= LONGEST_DECODE for request in self.requests]
        return "decode" if all(decodes) else "mixed" if any(decodes) else "prefill"

    @property
    def group(self) -> str:
        if self.listed_under is not None:
            return self.listed_under
        if any(request.prefixes for request in self.requests):
            return SHARED
        if self.layer.window is not None:
            return "window"
        if self.phase == "mixed":
            return self.phase
        return f"{self.phase}, {'FP8' if self.dtype == FP8 else '16-bit'}"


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


def other_heads() -> list[Case]:
    """Head sizes that the yardstick and the sweep leave out."""
    batches = {"decode-64x2k": (Request(1, 2048),) * 64, "prefill-1x4k": (Request(4096, 4096),)}
    return [
        Case(f"head-{layer.head_size}/{name}/bf16", layer, requests, "bf16")
        for layer in (*(Layer(32, 8, size) for size in (32, 80, 96, 192)), Layer(16, 2, 512))
        for name, requests in batches.items()
    ]


def in_fp16(cases: Iterable[Case]) -> list[Case]:
    """Cases that differed only in their cache's dtype become one."""
    distinct: dict[str, Case] = {}
    for case in cases:
        name = f"{case.name.rpartition('/')[0]}/fp16"
        distinct.setdefault(name, replace(case, name=name, kv="fp16", bf16_peers=False))
    return list(distinct.values())


def matching(cases: Iterable[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases whose name matches any of the regular expressions; all if there are none."""
    return [case for case in cases if re.search("|".join(patterns), case.name)]
