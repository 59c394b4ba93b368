"""Online softmax in base 2, from the first key to the stored row."""

import math

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_factor, locate, present, store_rows
from attn_backend.kernels.triton.device.work import Rows
from attn_backend.kernels.triton.records import Results, Softmax

LOG2_E = tl.constexpr(math.log2(math.e))
NO_WEIGHT = tl.constexpr(-math.inf)
# A finite start for the running maximum keeps rows without keys free of inf - inf.
_LOWEST = tl.constexpr(-3e38)


@triton.jit
def begin(rows: tl.constexpr, columns: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fields of a `Softmax` over no keys."""
    row_max = tl.full([rows], _LOWEST, tl.float32)
    return row_max, tl.zeros([rows], tl.float32), tl.zeros([rows, columns], tl.float32)


@triton.jit
def weigh(row_max: tl.tensor, logits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum, the factor on the sums so far, and the weights of `logits` [rows, n]."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    return new_max, tl.exp2(row_max - new_max), tl.exp2(logits - new_max[:, None])


@triton.jit
def finish(softmax: Softmax, rows: Rows, results: Results, value_size: tl.constexpr) -> None:
    """Add the sink, normalise, and store the output and the LSE."""
    sink = tl.maximum(
        _load_sinks(results.sinks_float32, rows),
        tl.maximum(
            _load_sinks(results.sinks_float16, rows), _load_sinks(results.sinks_bfloat16, rows)
        ),
    )
    row_max, decay, weight = weigh(softmax.row_max, sink[:, None] * LOG2_E)
    row_sum = softmax.row_sum * decay + tl.sum(weight, 1)
    factor = tl.div_rn(decay, tl.where(row_sum == 0, 1.0, row_sum))
    factor *= load_factor(results.v_descale, rows.request, rows.kv_head)
    out = locate(results.out, rows.request, rows.token, rows.head)
    store_rows(out, rows.owned, softmax.output * factor[:, None], value_size)
    lse = locate(results.lse, rows.request, rows.token, rows.head)
    wanted = rows.owned & present(results.lse.address)
    tl.store(lse, (row_max + tl.log2(row_sum)) * (1 / LOG2_E), mask=wanted)


@triton.jit
def _load_sinks(sinks: tl.tensor, rows: Rows) -> tl.tensor:
    given = present(sinks)
    return tl.where(given, tl.load(sinks + rows.head, mask=given).to(tl.float32), NO_WEIGHT)
