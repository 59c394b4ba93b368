"""How far two engines' log-probabilities differ on one text, and how far they may."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

LISTED = 20
"""The likeliest tokens that an engine reports at each position."""
_COMPARED = 5

EXPLAINED = {
    "float32": 0.001,
    "float16": 0.02,
    "bfloat16": 0.12,
    "fp8": 0.3,
    "fp8_e4m3": 0.3,
    "fp8_ds_mla": 0.3,
    "fp8_e5m2": 0.6,
    "fp8_per_token_head": 0.3,
    "int8_per_token_head": 0.15,
    "int4_per_token_head": 0.7,
    "int_k8v4": 0.3,
}
"""By cache format, the mean difference in nats that its rounding explains."""
_NOISE_MARGIN = 2
_WORST_MARGIN = 3  # One request's mean is noisier than the mean of all.


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """At each position, by token."""

    def after(self, count: int) -> Answer:
        return Answer(self.tokens[count:], self.logprobs[count:])


@dataclass(frozen=True)
class Difference:
    mean: float
    """In nats, over the reference's likeliest tokens at each position."""
    worst_request: float
    same_top_token: float
    """A fraction of the positions."""


def difference(references: Sequence[Answer], others: Sequence[Answer]) -> Difference:
    by_request, same_top = [], []
    for reference, other in zip(references, others, strict=True):
        assert reference.tokens == other.tokens, "vLLM did not replay the tokens that it was given"
        positions = list(zip(reference.logprobs, other.logprobs, strict=True))
        by_request.append(fmean(_gap(expected, found) for expected, found in positions))
        same_top += [_share_a_top_token(expected, found) for expected, found in positions]
    return Difference(fmean(by_request), max(by_request), fmean(same_top))


def allowance(formats: Iterable[str], noise: Difference) -> Difference:
    """`noise` is the stock backend's difference from itself, where it rounds in another order.

    It shows how much this model magnifies a rounding error, as routers and 8-bit activations do.
    """
    explained = max(EXPLAINED[name] for name in formats)
    return Difference(
        mean=explained + _NOISE_MARGIN * noise.mean,
        worst_request=_WORST_MARGIN * explained + _NOISE_MARGIN * noise.worst_request,
        same_top_token=0,  # Near ties make it no test.
    )


def is_within(found: Difference, allowed: Difference) -> bool:
    return (
        found.mean <= allowed.mean < math.inf  # If stock gives NaN, nothing is proved.
        and found.worst_request <= allowed.worst_request
    )


def _gap(expected: dict[int, float], found: dict[int, float]) -> float:
    """A token that `found` does not list is no likelier than the last one that it does."""
    if any(map(math.isnan, (*expected.values(), *found.values()))):
        return math.inf
    floor = sorted(found.values(), reverse=True)[:LISTED][-1]
    likeliest = sorted(expected, key=expected.__getitem__, reverse=True)[:_COMPARED]
    return fmean(abs(expected[token] - found.get(token, floor)) for token in likeliest)


def _share_a_top_token(expected: dict[int, float], found: dict[int, float]) -> bool:
    """16-bit logits often tie."""
    tops = max(expected.values()), max(found.values())
    return any((logprob, found.get(token)) == tops for token, logprob in expected.items())
