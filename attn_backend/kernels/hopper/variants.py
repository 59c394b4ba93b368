"""Turn a problem into the source of a kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.decode import decode_costs, lean_rows, lean_variant, pad
from attn_backend.kernels.cuda.sources import (
    LARGEST_GROUP,
    Target,
    Tiles,
    Variant,
    attention_config,
)
from attn_backend.kernels.hopper import tuning
from attn_backend.kernels.hopper.tuning import PrefillTiling
from attn_backend.spec import Limits, Problem

ARCH = "sm_90a"
TARGET = Target(ARCH, 90)

_SM_SHARED_BYTES = 228 * 1024
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # producer's and consumers', by warpgroups


def attention_variant(problem: Problem, limits: Limits) -> Variant:
    return _choose(problem, lean_rows(pad(problem), limits))


@lru_cache(maxsize=1024)  # `attention` asks at every call.
def _choose(problem: Problem, rows: int | None) -> Variant:
    decodes = not tuning.is_expanded(problem)
    if decodes and rows:
        return lean_variant(problem, rows, TARGET, _SM_SHARED_BYTES - 1024, _SM_SHARED_BYTES)
    padded, tiled = pad(problem), tuning.tiled(problem)
    decode = tuning.decode_tiling(padded) if decodes else tuning.UNUSED_DECODE
    prefill = tuning.prefill_tiling(tiled)
    tiles = Tiles(
        decode_rows=decode.rows,
        decode_keys=decode.keys,
        decode_warps=decode.warps,
        prefill_rows=prefill.rows,
        prefill_keys=prefill.keys,
    )
    shared_bytes = int(max(decode.shared_bytes(padded), prefill.shared_bytes(tiled)))
    settings = decode.settings(padded) | _prefill_settings(tiled, prefill)
    config = attention_config(
        problem, TARGET, tiles, decodes=decodes, shared_bytes=shared_bytes, **settings
    )
    summed_columns = problem.value_size + -problem.value_size % 16
    return Variant(
        target=TARGET,
        source=Source("mixed", config + wgmma_widths({prefill.keys, summed_columns})),
        threads=128 * (prefill.groups + 1),
        shared_bytes=shared_bytes,
        tiles=tiles if decodes else replace(tiles, decode_rows=0),
        costs=tuning.add_prefill_costs(decode_costs(padded, decode, lean=False), tiled, prefill),
    )


def _prefill_settings(tiled: Problem, prefill: PrefillTiling) -> dict[str, int]:
    producer_registers, consumer_registers = _REGISTERS[prefill.groups]
    return {
        "head_columns": int(tiled.head_size),
        "value_columns": int(tiled.value_size),
        "largest_group": LARGEST_GROUP,
        "consumer_groups": prefill.groups,
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
        "query_stages": prefill.query_stages,
        "key_stages": prefill.key_stages,
        "value_stages": prefill.value_stages,
        "narrow_stages": prefill.narrow_stages,
    }


def wgmma_widths(widths: set[int]) -> str:
    """Spell out the operand lists that `ptx/wgmma.cuh` needs."""
    calls = []
    for width in sorted(widths):
        count = width // 2
        accumulators = ", ".join(f"%{i}" for i in range(count))
        others = ", ".join(f'"%{count + i}"' for i in range(6))
        bindings = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        calls.append(f'WGMMA_WIDTH({width}, "{{{accumulators}}}", {others}, {bindings})')
    return f"#define WGMMA_WIDTHS {' '.join(calls)}\n"
