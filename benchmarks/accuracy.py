"""Check an output against float64: sampled rows, in every head of every input set."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import torch

from attn_backend import reference
from attn_backend.spec import FP8
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from benchmarks.results import Record

RANDOM_REQUESTS = 6
SPAN_ROWS = 8
TOLERANCE = 0.01  # for 16-bit inputs: about twice the peers' largest errors
TIMES_PLAIN = 2
"""In FP8, a span may have this many times the error of plain attention on the same input."""
PEER_FP8_TOLERANCE = 0.06  # The peers round probabilities to FP8, which alone costs 0.027.


class Expected:
    """The float64 output of a case's sampled spans of rows, computed once for all contenders."""

    def __init__(self, inputs: Inputs) -> None:
        case = inputs.case
        self._peer_tolerance = PEER_FP8_TOLERANCE if case.kv_dtype.itemsize == 1 else TOLERANCE
        starts = inputs.cu_seqlens_q.tolist()
        self._spans, tolerances = [], []
        for request, top, bottom in sampled_spans(case):
            rows = slice(starts[request] + top, starts[request] + bottom)
            last = case.requests[request].first_position + bottom - 1
            end = case.layer.end_key(last, case.requests[request].context)
            attend = _span_attention(inputs, request, rows, end)
            exact = attend(torch.float64)
            self._spans.append((rows, exact))
            if case.dtype == FP8:
                plain_error = (attend(case.out_dtype) - exact).norm() / exact.norm()
                one_rounding = torch.finfo(case.out_dtype).eps / 2
                tolerances.append((TIMES_PLAIN * plain_error).clamp(min=one_rounding))
            else:
                tolerances.append(exact.new_full((), TOLERANCE))
        self._tolerances = torch.stack(tolerances)

    def judge(self, out: torch.Tensor, peer: bool = False) -> Record:
        """`error` is the norm of the difference over the norm; a wrong output adds `failure`.

        Each span must pass alone, as rows with few keys are larger and would drown the others.
        """
        if not out.isfinite().all():
            return {"failure": "the output has rows that are unwritten or not finite"}
        differences = torch.stack([(out[:, rows] - exact).norm() for rows, exact in self._spans])
        norms = torch.stack([exact.norm() for _, exact in self._spans])
        errors = differences / norms
        tolerances = self._tolerances.clamp(min=self._peer_tolerance if peer else 0)
        nearest = (errors / tolerances).argmax()
        error, tolerance = float(errors[nearest]), float(tolerances[nearest])
        verdict: Record = {"error": float(differences.norm() / norms.norm())}
        verdict["of_tolerance"] = error / tolerance
        if not error <= tolerance:
            verdict["failure"] = f"wrong output: error {error:.4f}, over {tolerance:.4f}"
        return verdict


def sampled_spans(case: Case) -> list[tuple[int, int, int]]:
    """(request, first row, end row): both ends and a random inner span of the chosen requests.

    Those are the first and last, the ones with most keys and most queries, and a few at random.
    """
    rng = random.Random(0)
    indices = range(len(case.requests))
    chosen = {
        indices[0],
        indices[-1],
        max(indices, key=lambda index: case.requests[index].context),
        max(indices, key=lambda index: case.requests[index].queries),
        *rng.sample(indices, min(RANDOM_REQUESTS, len(indices))),
    }
    spans = []
    for index in sorted(chosen):
        rows = min(SPAN_ROWS, case.requests[index].queries)
        last = case.requests[index].queries - rows
        spans += [(index, top, top + rows) for top in sorted({0, rng.randint(0, last), last})]
    return spans


def _span_attention(
    inputs: Inputs, request: int, rows: slice, end: int
) -> Callable[[torch.dtype], torch.Tensor]:
    """Plain attention in a given precision, for the rows of `request` whose keys stop at `end`.

    Its result is [sets, rows, q_heads, value_size].
    """
    layer = inputs.case.layer
    if inputs.indices is None:
        stored = _stored(inputs, request, layer.first_key(end - (rows.stop - rows.start)), end)
    else:
        stored = inputs.cache.flatten(1, 2)[:, inputs.indices[rows].flatten().long()]
    k, v = inputs.case.split(stored)
    if inputs.case.kv_format:
        k, v = reference.decode(k, v, inputs.case.kv_format)
    q, k, v = map(_sets_as_heads, (inputs.q[:, rows], k, v))
    if inputs.indices is not None:  # Each row is a request, with its own keys.
        q, k, v = (x[0].unflatten(0, (rows.stop - rows.start, -1)) for x in (q, k, v))

    def attend(precision: torch.dtype) -> torch.Tensor:
        out, _ = reference.attention(
            q,
            k,
            v,
            softmax_scale=layer.scale,
            window_size=layer.reach,
            sinks=None if inputs.sinks is None else inputs.sinks.repeat(inputs.sets),
            precision=precision,
        )
        return out.flatten(0, 1).unflatten(1, (inputs.sets, layer.q_heads)).transpose(0, 1)

    return attend


def _stored(inputs: Inputs, request: int, first: int, end: int) -> torch.Tensor:
    """[sets, end - first, kv_heads, stored_size]"""
    table, page_size = inputs.block_table, inputs.case.page_size
    if table is None or page_size is None:
        return inputs.cache[:, int(inputs.cu_seqlens_k[request]) :][:, first:end]
    pages = table[request, first // page_size : math.ceil(end / page_size)].long()
    tokens = inputs.cache.view(torch.uint8)[:, pages].view(inputs.cache.dtype).flatten(1, 2)
    return tokens[:, first % page_size :][:, : end - first]


def _sets_as_heads(tensor: torch.Tensor) -> torch.Tensor:
    """[sets, tokens, heads, size] to [1, tokens, sets * heads, size], so one call does all sets."""
    return tensor.float().transpose(0, 1).flatten(1, 2)[None]
