"""The prefill kernel, `csrc/kernels/sm90/prefill.cu`, which serves any batch."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.sm80.decode import DecodeTiling, decode_costs, pad
from attn_backend.kernels.cuda.sm90 import prefill_tuning as tuning
from attn_backend.kernels.cuda.sm90.prefill_tuning import PrefillTiling
from attn_backend.kernels.cuda.sm90.target import TARGET, wgmma_widths
from attn_backend.kernels.cuda.variant import (
    LARGEST_GROUP,
    Tiles,
    Variant,
    attention_config,
)
from attn_backend.spec import Problem


@lru_cache(maxsize=1024)  # `attention` asks at every call.
def variant(problem: Problem, shares: bool, decode_only: DecodeTiling | None = None) -> Variant:
    """With `decode_only`, the decode kernel's tiles, the prefill path is for shared prefixes."""
    decodes = not tuning.is_expanded(problem)
    padded, for_prefill = pad(problem), tuning.pad_for_prefill(problem)
    decode = decode_only or (tuning.decode_tiling(padded) if decodes else tuning.UNUSED_DECODE)
    prefill = (tuning.prefix_tiling if decode_only else tuning.prefill_tiling)(for_prefill)
    tiles = Tiles(
        decode_rows=decode.rows,
        decode_keys=decode.keys,
        decode_warps=decode.warps,
        prefill_rows=prefill.rows,
        prefill_keys=prefill.keys,
    )
    shared_bytes = int(max(decode.shared_bytes(padded), prefill.shared_bytes(for_prefill)))
    settings = decode.settings(padded) | _prefill_settings(for_prefill, prefill)
    config = attention_config(
        problem,
        TARGET,
        tiles,
        shares=shares,
        writes_cache=bool(decode_only),
        decodes=decodes,
        shared_bytes=shared_bytes,
        **settings,
    )
    output_columns = problem.value_size + -problem.value_size % 16
    return Variant(
        target=TARGET,
        source=Source("sm90/prefill", config + wgmma_widths({prefill.keys, output_columns})),
        threads=128 * (prefill.warpgroups + 1),
        shared_bytes=shared_bytes,
        tiles=tiles if decodes else replace(tiles, decode_rows=0),
        shares=shares,
        writes_cache=bool(decode_only),
        costs=tuning.add_prefill_costs(
            decode_costs(padded, decode, alone=bool(decode_only)), for_prefill, prefill
        ),
    )


def _prefill_settings(for_prefill: Problem, prefill: PrefillTiling) -> dict[str, int]:
    producer_registers, consumer_registers = tuning.registers(for_prefill, prefill)
    return {
        "head_columns": int(for_prefill.head_size),
        "value_columns": int(for_prefill.value_size),
        "largest_group": LARGEST_GROUP,
        "consumer_warpgroups": prefill.warpgroups,
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
        "query_stages": prefill.query_stages,
        "key_stages": prefill.key_stages,
        "value_stages": prefill.value_stages,
        "quantised_stages": prefill.quantised_stages,
    }
