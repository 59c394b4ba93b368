"""The sources that every CUDA family builds, and the record of one attention kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attn_backend.jit.source import Source, config_header
from attn_backend.kv import DS_MLA, CacheFormat, formats_of
from attn_backend.spec import FP8, Problem

PLANNER_THREADS = 512
ARRIVALS_PER_SLOT = 16
LARGEST_GROUP = 128  # query heads per KV head
TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    FP8: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "i8",
    torch.uint8: "u4",
}
"""The C++ type of each dtype of an element or a code."""


@dataclass(frozen=True)
class Target:
    arch: str
    """What the compiler builds for."""
    isa: int
    """The newest instruction set that the source may use, as 75 for sm_75."""

    @property
    def starts_early(self) -> bool:
        """Whether a launch may overlap the one before."""
        return self.isa >= 90


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Nanoseconds for one block. `csrc/schedule/planner/stream_k.cuh` says what each means.

    `python -m benchmarks.costs` refits them on the card at hand.
    """

    decode_step_cost: int
    decode_tile_cost: int
    decode_merge_cost: int
    decode_split_cost: int
    prefill_step_cost: int = 0
    prefill_tile_cost: int = 0
    prefill_merge_cost: int = 0
    prefill_split_cost: int = 0
    prefill_shared_split_cost: int = 0


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """What the planner knows of a kernel. Rows are query heads times tokens."""

    decode_rows: int
    """0 if the kernel has no decode path."""
    decode_keys: int
    """Per warp and step."""
    decode_warps: int
    prefill_rows: int = 0
    """0 if the kernel has no prefill path."""
    prefill_keys: int = 0

    @property
    def slot_rows(self) -> int:
        """The most rows that one KV split leaves for the merge."""
        return max(self.decode_warps * self.decode_rows, self.prefill_rows)


@dataclass(frozen=True, kw_only=True)
class Variant:
    target: Target
    source: Source
    threads: int
    shared_bytes: int
    tiles: Tiles
    costs: Costs
    blocks_per_sm: int = 1
    shares: bool = False
    """Whether it can read shared prefixes once."""
    writes_cache: bool = False
    """Whether it can store the step's new tokens itself. Only a kernel for decodes does."""


def planner_source(isa: int, shares: bool = False) -> Source:
    return Source("planner", config_header(isa=isa, shares=shares))


def cache_write_source(
    source_dtype: torch.dtype,
    cache_dtype: torch.dtype,
    isa: int,
    kv_format: str | None = None,
    sizes: tuple[int, int] = (0, 0),
) -> Source:
    """Only a compact cache's kernel depends on the `sizes` of the heads."""
    head_size, value_size = sizes if kv_format else (0, 0)
    config = config_header(
        isa=isa,
        source=TYPES[source_dtype],
        head_size=head_size,
        value_size=value_size,
        **_cache_types(cache_dtype, kv_format),
    )
    return Source("write_cache", config)


def _cache_types(kv_dtype: torch.dtype, kv_format: str | None) -> dict[str, str]:
    """They name the formats of `csrc/kv/formats`."""
    keys, values = map(_row_type, formats_of(kv_dtype, kv_format))
    return {"cache": keys, "value_cache": values}


def _row_type(row: CacheFormat) -> str:
    if row.name == DS_MLA:
        return "DsMla"
    element = "paired_u4" if row.groups == 2 else TYPES[row.dtype]
    return f"Scaled<{element}, {str(row.rotated).lower()}>" if row.scaled else element


def attention_config(
    problem: Problem,
    target: Target,
    tiles: Tiles,
    *,
    shares: bool = False,
    writes_cache: bool = False,
    merger_columns: int = 256,
    **own: str | int,
) -> str:
    """The settings that all attention kernels take, and a kernel's `own`."""
    return config_header(
        isa=target.isa,
        query=TYPES[problem.q_dtype],
        **_cache_types(problem.kv_dtype, problem.kv_format),
        output=TYPES[problem.out_dtype],
        head_size=int(problem.head_size),
        value_size=int(problem.value_size),
        softcap=bool(problem.softcap),
        batch_invariant=bool(problem.batch_invariant),
        shares=shares,
        writes_cache=writes_cache,
        own_columns=min(int(problem.value_size), merger_columns),
        slot_rows=tiles.slot_rows,
        arrivals_per_slot=ARRIVALS_PER_SLOT,
        decode_rows=tiles.decode_rows,
        decode_keys=int(tiles.decode_keys),
        decode_warps=tiles.decode_warps,
        prefill_keys=tiles.prefill_keys,
        **own,
    )
