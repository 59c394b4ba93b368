"""The MLA kernel, for values of 512 columns, `csrc/kernels/sm90/mla.cu`."""

from __future__ import annotations

from functools import lru_cache

from attn_backend.jit.source import Source
from attn_backend.kernels.cuda import latent
from attn_backend.kernels.cuda.latent import has_latent_sizes, latent_refusal
from attn_backend.kernels.cuda.sm80.decode import CONTROL_BYTES
from attn_backend.kernels.cuda.sm90.schedule import TmaSchedule
from attn_backend.kernels.cuda.sm90.target import TARGET, wgmma_widths
from attn_backend.kernels.cuda.variant import Costs, Tiles, Variant, attention_config
from attn_backend.kernels.sharing import can_share
from attn_backend.kv import LATENT_SIZES
from attn_backend.spec import FP8, Limits, Problem

SIZES = {LATENT_SIZES, (512, 512)}

_ROWS = _KEYS = 64


class MlaSchedule(TmaSchedule):
    def _box_columns(self) -> tuple[int, int, int]:
        return 64, 64, 64  # A quantised box lands in the space of a 16-bit one.


def refusal(problem: Problem) -> str | None:
    if problem.indexed or has_latent_sizes(problem):
        return latent_refusal(problem)
    too_many = problem.group_size > _ROWS
    return f"at heads of 512 it takes {_ROWS} query heads per KV head" if too_many else None


def multiplies_in_fp8(problem: Problem) -> bool:
    both = problem.q_dtype == problem.kv_dtype == FP8
    return both and has_latent_sizes(problem) and not problem.indexed


def folded(problem: Problem) -> Problem:
    return latent.folded(problem, _ROWS)


def variant(problem: Problem, limits: Limits) -> Variant:
    rows = min(folded(problem).group_size * (limits.query_len or limits.tokens), _ROWS)
    shares = can_share(problem, limits) and 2 * folded(problem).group_size <= _ROWS
    return _choose(problem, rows, shares)


@lru_cache(maxsize=1024)  # `attention` asks at every call.
def _choose(problem: Problem, rows: int, shares: bool) -> Variant:
    is_latent = has_latent_sizes(problem)
    in_fp8 = multiplies_in_fp8(problem)
    row_bytes = 4 * problem.head_size + 2 * problem.value_size if in_fp8 else 6 * problem.head_size
    shared_bytes = CONTROL_BYTES + _ROWS * (row_bytes + 2 * _KEYS)
    tiles = Tiles(
        decode_rows=0, decode_keys=16, decode_warps=1, prefill_rows=_ROWS, prefill_keys=_KEYS
    )
    config = attention_config(
        problem,
        TARGET,
        tiles,
        shares=shares,
        latent=is_latent,
        indexed=bool(problem.indexed),
        fp8_products=in_fp8,
        value_columns=int(problem.value_size),
        control_bytes=CONTROL_BYTES,
        shared_bytes=shared_bytes,
        largest_group=_ROWS,
    )
    # Fitted to the latent cache on an H100, where a step takes as long as its loads.
    costs = Costs(
        decode_step_cost=1,
        decode_tile_cost=1,
        decode_merge_cost=1,
        decode_split_cost=1,
        prefill_step_cost=1700 if is_latent else 3000,
        prefill_tile_cost=3000,
        prefill_merge_cost=4000,
        prefill_split_cost=16 * rows,
        prefill_shared_split_cost=40 if problem.indexed else 100,
    )
    return Variant(
        target=TARGET,
        source=Source("sm90/mla", config + wgmma_widths({_KEYS, 128})),
        threads=512,
        shared_bytes=shared_bytes,
        tiles=tiles,
        costs=costs,
        shares=shares,
    )
