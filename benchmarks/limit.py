"""The least time that an H100 SXM or an H200 could take on a case."""

from __future__ import annotations

from attn_backend.spec import FP8
from benchmarks.cases import Case

LAUNCH_US = 1.4
H100_BYTES_PER_US = 3.35e6
H200_BYTES_PER_US = 4.8e6
OPERATIONS_PER_US = 798e6
FP8_OPERATIONS_PER_US = 1500e6


def bytes_per_us(card: str) -> float:
    """The two cards differ only in their memory. Any other is held to the H100's."""
    return H200_BYTES_PER_US if "H200" in card else H100_BYTES_PER_US


def moved_bytes(case: Case) -> int:
    """q, the output, and every visible key and value, once each."""
    layer = case.layer
    keys = sum(r.context - layer.first_key(r.first_position) for r in case.requests)
    keys -= _repeated_keys(case)
    if layer.top_k:
        keys = sum(min(r.context, r.queries * layer.top_k) for r in case.requests)
    cache = keys * layer.kv_heads * case.token_bytes
    row = layer.head_size * case.dtype.itemsize + layer.value_size * case.out_dtype.itemsize
    return cache + case.tokens * layer.q_heads * row


def _repeated_keys(case: Case) -> int:
    """The keys that each request sees of those that an earlier one holds too."""
    repeated, seen = 0, set()
    for request in case.requests:
        end = max((end for name, end in request.prefixes if name in seen), default=0)
        repeated += max(end - case.layer.first_key(request.first_position), 0)
        seen.update(name for name, _ in request.prefixes)
    return repeated


def operations(case: Case) -> int:
    """Multiplications and additions of the two matrix products, on unmasked pairs only."""
    layer = case.layer
    pairs = sum(
        layer.top_k or layer.end_key(position, request.context) - layer.first_key(position)
        for request in case.requests
        for position in range(request.first_position, request.context)
    )
    return 2 * pairs * layer.q_heads * (layer.head_size + layer.value_size)


def limit_us(case: Case, card: str = "H100") -> float:
    rate = FP8_OPERATIONS_PER_US if case.dtype == FP8 else OPERATIONS_PER_US
    return LAUNCH_US + max(moved_bytes(case) / bytes_per_us(card), operations(case) / rate)
