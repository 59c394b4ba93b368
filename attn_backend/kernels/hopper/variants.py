"""Turn a problem and its tuning into the source of a kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attn_backend.jit.source import Source, config_header
from attn_backend.kernels.hopper import tuning as limits
from attn_backend.kernels.hopper.tuning import PrefillTiling, Tuning
from attn_backend.spec import FP8, Problem

ARCH = "sm_90a"
PLANNER = Source("plan")
PLANNER_THREADS = 512
ARRIVALS_PER_BLOCK = 16
LARGEST_GROUP = 128  # query heads per KV head

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float", FP8: "e4m3"}
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # producer's and consumers', by warpgroups


@dataclass(frozen=True)
class Variant:
    source: Source
    threads: int
    shared_bytes: int
    partial_rows: int
    """The most rows that one piece of a cut unit leaves for the merge."""


def attention_variant(problem: Problem, tuning: Tuning) -> Variant:
    decode, prefill = tuning.decode, tuning.prefill
    shared_bytes = decode.shared_bytes(problem)
    partial_rows = decode.warps * decode.rows
    if prefill is None:
        entry, threads = "lean", 32 * decode.warps
        # Two blocks of a launch must not land on one SM, where they would run at half speed.
        shared_bytes = max(shared_bytes, limits.SM_SHARED_BYTES // 2)
        own, tail = {}, ""
    else:
        entry, threads = "mixed", 128 * (prefill.groups + 1)
        shared_bytes = max(shared_bytes, prefill.shared_bytes(problem))
        partial_rows = max(partial_rows, prefill.rows)
        own, tail = _prefill_settings(prefill), _wgmma_widths({prefill.keys, problem.head_size})
    config = config_header(
        query=_TYPES[problem.q_dtype],
        cache=_TYPES[problem.kv_dtype],
        output=_TYPES[problem.out_dtype],
        head_size=int(problem.head_size),
        softcap=bool(problem.softcap),
        batch_invariant=bool(problem.batch_invariant),
        control_bytes=limits.CONTROL_BYTES,
        shared_bytes=int(shared_bytes),
        partial_rows=partial_rows,
        arrivals_per_block=ARRIVALS_PER_BLOCK,
        decode_rows=decode.rows,
        decode_keys=int(decode.keys),
        decode_warps=decode.warps,
        decode_stages=decode.stages,
        decode_prefetch_tiles=decode.prefetch_tiles,
        **own,
    )
    return Variant(Source(entry, config + tail), threads, shared_bytes, partial_rows)


def cache_write_source(source_dtype: torch.dtype, cache_dtype: torch.dtype) -> Source:
    config = config_header(source=_TYPES[source_dtype], cache=_TYPES[cache_dtype])
    return Source("write_cache", config)


def _prefill_settings(prefill: PrefillTiling) -> dict[str, int]:
    producer_registers, consumer_registers = _REGISTERS[prefill.groups]
    return {
        "largest_group": LARGEST_GROUP,
        "consumer_groups": prefill.groups,
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
        "prefill_keys": prefill.keys,
        "query_stages": prefill.query_stages,
        "key_stages": prefill.key_stages,
        "value_stages": prefill.value_stages,
        "narrow_stages": prefill.narrow_stages,
    }


def _wgmma_widths(widths: set[int]) -> str:
    """Spell out the operand lists that `ptx/wgmma.cuh` needs."""
    calls = []
    for width in sorted(widths):
        count = width // 2
        accumulators = ", ".join(f"%{i}" for i in range(count))
        others = ", ".join(f'"%{count + i}"' for i in range(6))
        bindings = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        calls.append(f'WGMMA_WIDTH({width}, "{{{accumulators}}}", {others}, {bindings})')
    return f"#define WGMMA_WIDTHS {' '.join(calls)}\n"
