"""What the backward kernels are compiled for, and their tiles."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import triton.language as tl

from attn_backend.kernels.gradients import logit_noise
from attn_backend.kernels.triton.backward.kernels import key_gradients, query_gradients
from attn_backend.kernels.triton.backward.records import RowStatistics, Tensors
from attn_backend.kernels.triton.device.softmax import weight_exponent
from attn_backend.kernels.triton.kv.unquantised import FLOAT_TYPES
from attn_backend.kernels.triton.launch import Source
from attn_backend.kernels.triton.records import Geometry, Lengths, Logits, Sinks
from attn_backend.kernels.triton.tuning import power_of_two, product_dtype
from attn_backend.kernels.triton.variants import tokens_signature
from attn_backend.spec import Card, Problem

_KIB = 1024


@dataclass(frozen=True, kw_only=True)
class Variant:
    held: int
    """The queries or keys whose gradients a block accumulates."""
    step: int
    """The keys or queries that it meets in one iteration of its loop."""
    head_size: int
    head_columns: int
    value_size: int
    value_columns: int
    product: tl.dtype
    weight_exponent: int
    logit_noise: float
    softcap: bool
    alibi: bool


@lru_cache(maxsize=256)
def sources(card: Card, problem: Problem) -> tuple[Source, Source]:
    """The queries' kernel and the keys'. Each has its `Variant` as its only constant."""
    product = product_dtype(card, problem)
    head_columns, value_columns = map(power_of_two, (problem.head_size, problem.value_size))
    width = max(head_columns, value_columns, 64)
    if product.itemsize == 4 or not problem.aligned:
        held, step, warps, stages = 32 if width == 64 else 16, 16, 4, 1
        if card.vendor == "nvidia" and 2 * (held + step) * width * 4 >= card.shared_bytes:
            held //= 2  # There, both held and both passing tiles lie in shared memory.
    elif card.vendor == "nvidia" and card.shared_bytes >= 160 * _KIB:
        held, step, warps = min(16384 // width, 128), min(8192 // width, 64), 8
        stages = 3 if card.shared_bytes >= 200 * _KIB else 2
    else:
        held, step, warps, stages = min(8192 // width, 64), min(4096 // width, 32), 4, 1
    variant = Variant(
        held=held,
        step=step,
        head_size=problem.head_size,
        head_columns=head_columns,
        value_size=problem.value_size,
        value_columns=value_columns,
        product=FLOAT_TYPES[product],
        # One less than the forward pass's, since a rebuilt weight may exceed 1 a little.
        weight_exponent=max(weight_exponent(product) - 1, 0),
        logit_noise=logit_noise(problem.head_size),
        softcap=problem.softcap > 0,
        alibi=problem.alibi,
    )
    tensors = Tensors(*[tokens_signature(problem.q_dtype, problem.aligned)] * 8)
    records = (tensors, RowStatistics(), Lengths(), Logits(), Geometry())
    return (
        Source(query_gradients, (*records, Sinks()), (variant,), warps, stages),
        Source(key_gradients, records, (variant,), warps, stages),
    )
