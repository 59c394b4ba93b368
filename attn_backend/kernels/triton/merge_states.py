"""Merge two finished results, each an output and its LSE, in one launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attn_backend.checks import is_aligned
from attn_backend.kernels.triton import launch
from attn_backend.kernels.triton.arguments import per_row, tokens
from attn_backend.kernels.triton.device.memory import load_rows, locate, store_rows
from attn_backend.kernels.triton.device.softmax import LOWEST, NO_WEIGHT, log_sum_exp, softmax_step
from attn_backend.kernels.triton.records import Tokens
from attn_backend.kernels.triton.tuning import power_of_two
from attn_backend.kernels.triton.variants import tokens_signature

_BLOCK_ELEMENTS = 2048

Result = tuple[torch.Tensor, torch.Tensor]
"""An output and its LSE, padded or packed."""


class _State(NamedTuple):
    out: Tokens
    lse: Any = Tokens("*fp32")


@triton.jit
def _merge_pair(
    first: _State,
    second: _State,
    merged: _State,
    request_tokens: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    value_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    live = row < rows
    request = row // heads // request_tokens
    token = row // heads % request_tokens
    head = row % heads

    first_lse = tl.load(locate(first.lse, request, token, head), mask=live, other=NO_WEIGHT)
    second_lse = tl.load(locate(second.lse, request, token, head), mask=live, other=NO_WEIGHT)
    lowest = tl.full([block_rows], LOWEST, tl.float32)
    larger, _, weights = softmax_step(lowest, tl.join(first_lse, second_lse), 1.0, 0)
    first_weight, second_weight = tl.split(weights)
    total = first_weight + second_weight

    # A part without keys may hold anything, so it is not read.
    columns = tl.arange(0, block_columns)
    first_rows = locate(first.out, request, token, head)
    second_rows = locate(second.out, request, token, head)
    first_out = load_rows(first_rows, first_lse != NO_WEIGHT, columns, value_size)
    second_out = load_rows(second_rows, second_lse != NO_WEIGHT, columns, value_size)
    divisor = tl.where(total == 0, 1.0, total)
    out = first_out.to(tl.float32) * (first_weight / divisor)[:, None]
    out += second_out.to(tl.float32) * (second_weight / divisor)[:, None]

    tl.debug_barrier()  # `merged` may be `first`, and several warps read each LSE.
    store_rows(locate(merged.out, request, token, head), live, out, value_size)
    tl.store(locate(merged.lse, request, token, head), log_sum_exp(larger, total), mask=live)


def merge_pair_source(dtype: torch.dtype, value_size: int, aligned: bool) -> launch.Source:
    state = _State(tokens_signature(dtype, aligned))
    columns = power_of_two(value_size)
    constants = (value_size, _BLOCK_ELEMENTS // columns, columns)
    return launch.Source(_merge_pair, (state, state, state, "i32", "i32", "i32"), constants)


def merge_pair(first: Result, second: Result, merged: Result) -> None:
    """`merged` may be `first`. The first call for a dtype and a size compiles."""
    out = merged[0]
    results = (first, second, merged)
    *_, request_tokens, heads, value_size = out.shape
    aligned = all(is_aligned(result[0]) for result in results)
    source = merge_pair_source(out.dtype, value_size, aligned)
    kernel = launch.load(source, out.device)
    if rows := out.shape[:-1].numel():
        grid = (-(-rows // source.constants[1]), 1)
        kernel.launch(grid, *map(_state, results), request_tokens, heads, rows)


def _state(result: Result) -> _State:
    out, lse = result
    return _State(tokens(out), per_row(lse))
