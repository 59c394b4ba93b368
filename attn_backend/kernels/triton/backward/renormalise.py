"""The extra pass for rows with very large logits, which kernels/gradients.py explains.

Both kernels must get the same bits for q·k as this pass does. They do, since all three multiply
tiles of one shape, and a matrix product treats its two operands alike.
"""

import triton
import triton.language as tl

from attn_backend.kernels.triton.backward.records import Tensors
from attn_backend.kernels.triton.backward.tiles import load_keys, union
from attn_backend.kernels.triton.device.logits import load_scale, score_unit, to_scores
from attn_backend.kernels.triton.device.mask import diagonal, visible, within
from attn_backend.kernels.triton.device.memory import load_factor
from attn_backend.kernels.triton.device.softmax import (
    LOG2_E,
    LOWEST,
    NO_WEIGHT,
    add_sink,
    largest_logit,
    log_sum_exp,
    softmax_step,
)
from attn_backend.kernels.triton.records import Geometry, Logits, Request, Sinks


@triton.jit
def renormalise(
    tensors: Tensors,
    scoring: Logits,
    sinks: Sinks,
    geometry: Geometry,
    number: tl.tensor,
    request: Request,
    token: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    out_dot: tl.tensor,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's reference and offset, as in `RowStatistics`, and a new `out_dot`: out · d_out."""
    kv_head = head // geometry.group_size
    scale = load_scale(scoring, number, kv_head)
    unit = score_unit(scale, scoring.softcap, variant)
    slope = load_factor(scoring.alibi_slopes, number, head)
    start, stop = visible(request, geometry, token)
    lowest, highest = union(start, stop, request.keys)

    reference = tl.full(lse.shape, LOWEST, tl.float32)
    row_sum, weighted, key_norm = tl.zeros_like(lse), tl.zeros_like(lse), 0.0
    for first_key in tl.range(lowest, highest, variant.step, num_stages=1):
        key = first_key + tl.arange(0, variant.step)
        stored = request.first_key + key
        keys, values = load_keys(tensors, number, stored, kv_head, key < highest, variant)
        key_norm = tl.maximum(key_norm, tl.max(_norm(keys)))
        products = tl.dot(query, tl.trans(keys), input_precision="ieee")
        distance = diagonal(request, token)[:, None] - key[None, :]
        scores, _ = to_scores(products, scale, scoring.softcap, slope, distance, variant)
        scores = tl.where(within(key, start, stop), scores, NO_WEIGHT)
        reference, decay, weights = softmax_step(reference, scores, unit, 0)
        d_weights = tl.dot(d_out, tl.trans(values), input_precision="ieee")
        row_sum = row_sum * decay + tl.sum(weights, 1)
        weighted = weighted * decay + tl.sum(weights * d_weights, 1)

    key_max = largest_logit(reference, row_sum, unit)
    row_max, key_share, row_sum = add_sink(key_max, row_sum, sinks, head + tl.zeros_like(token))
    shortfall = lse - log_sum_exp(row_max, row_sum)
    whole = shortfall <= variant.logit_noise * (scale * _norm(query) * key_norm + tl.abs(lse))
    offset = tl.log2(row_sum) + (row_max - key_max + tl.where(whole, 0.0, shortfall)) * LOG2_E
    # Taken from the same weights, it cancels exactly where one key has them all.
    return reference, offset, tl.where(whole, tl.div_rn(weighted * key_share, row_sum), out_dot)


@triton.jit
def _norm(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1))
