"""Seeded cases away from the yardstick's shapes, to find cliffs."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from benchmarks.cases import LONGEST_DECODE, Case, Layer, Request

T = TypeVar("T")

GROUP_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
KV_HEADS = (1, 2, 4, 4, 8, 8, 8)
HEAD_SIZES = (64, 128, 256)
PAGE_SIZES = (16, 32, 48, 64, 128, 256)
WINDOWS = (128, 256, 512, 1024, 2048, 4096) + (None,) * 8
CACHES = ("bf16", "fp16", "fp8")
WIDEST_QUERY = 8192  # q_heads * head_size
MOST_CONTEXT = 400_000  # tokens of a batch's decodes, on average, to bound the cache
MOST_PREFILL = 8192  # query tokens of a batch's prefills
DEEPEST_TREE = 3


def sweep(seed: int = 0, count: int = 40) -> list[Case]:
    """Each axis is dealt like a deck of cards, so that even a short sweep covers all its values."""
    rng = random.Random(seed)
    group_sizes, head_sizes = _deal(rng, GROUP_SIZES), _deal(rng, HEAD_SIZES)
    page_sizes, windows, caches = _deal(rng, PAGE_SIZES), _deal(rng, WINDOWS), _deal(rng, CACHES)
    kinds = _deal(rng, list(_BATCHES))
    cases = []
    for number in range(count):
        kind, kv, page_size = next(kinds), next(caches), next(page_sizes)
        layer = _layer(rng, next(group_sizes), next(head_sizes), next(windows), kv)
        requests = tuple(_BATCHES[kind](rng))
        shape = f"{layer.q_heads}q{layer.kv_heads}kv-d{layer.head_size}-p{page_size}"
        shape += f"-w{layer.window}" if layer.window else ""
        shape += "-sinks" if layer.sinks else ""
        name = f"{number:02}-{shape}/{kind}-{len(requests)}/{kv}"
        cases.append(Case(name, layer, requests, kv, page_size))
    return cases


def trees(seed: int = 0, count: int = 20) -> list[Case]:
    """Decodes and verifications that share prefixes, some of them beside prefills."""
    rng = random.Random(seed)
    group_sizes, head_sizes = _deal(rng, GROUP_SIZES), _deal(rng, HEAD_SIZES)
    page_sizes, caches = _deal(rng, PAGE_SIZES), _deal(rng, CACHES)
    kinds = _deal(rng, ("decode", "decode", "verify", "mixed"))
    cases = []
    for number in range(count):
        kind, kv, page_size = next(kinds), next(caches), next(page_sizes)
        layer = _layer(rng, next(group_sizes), next(head_sizes), None, kv)
        queries = rng.randint(2, 4) if kind == "verify" else 1
        requests = _leaves(rng, rng.choice((6, 20, 50, 100, 200)), queries, (), itertools.count())
        rng.shuffle(requests)
        requests += _prefill(rng, most_requests=2) if kind == "mixed" else []
        shape = f"{layer.q_heads}q{layer.kv_heads}kv-d{layer.head_size}-p{page_size}"
        name = f"tree{number:02}-{shape}/{kind}-{len(requests)}/{kv}"
        cases.append(Case(name, layer, tuple(requests), kv, page_size))
    return cases


def _leaves(
    rng: random.Random,
    count: int,
    queries: int,
    prefixes: tuple[tuple[int, int], ...],
    names: Iterator[int],
) -> list[Request]:
    """`count` requests that have `prefixes` in common, and may fall into groups that have more."""
    end = prefixes[-1][1] if prefixes else 0
    if count == 1 or rng.random() < len(prefixes) / DEEPEST_TREE:
        return [Request(queries, end + _length(rng, 400, 8192), prefixes) for _ in range(count)]
    cuts = rng.sample(range(1, count), min(rng.choice((0, 0, 2, 7)), count - 1))
    return [
        leaf
        for first, last in itertools.pairwise([0, *sorted(cuts), count])
        for node in [(next(names), end + _length(rng, rng.choice((500, 3000)), 16384))]
        for leaf in _leaves(rng, last - first, queries, (*prefixes, node), names)
    ]


def _deal(rng: random.Random, values: Sequence[T]) -> Iterator[T]:
    while True:
        yield from rng.sample(values, len(values))


def _layer(rng: random.Random, group: int, head_size: int, window: int | None, kv: str) -> Layer:
    kv_heads = rng.choice([n for n in KV_HEADS if n * group * head_size <= WIDEST_QUERY])
    # FA3 takes sinks only in bf16, and for at most 64 query heads.
    sinks = rng.random() < 0.3 and kv != "fp16" and kv_heads * group <= 64
    return Layer(kv_heads * group, kv_heads, head_size, sinks, window)


def _length(rng: random.Random, median: int, longest: int) -> int:
    return min(longest, LONGEST_DECODE + math.ceil(rng.lognormvariate(math.log(median), 0.8)))


def _decode(rng: random.Random, queries: int = 1) -> list[Request]:
    median = rng.choice((500, 2000, 6000, 16000))
    count = rng.choice([n for n in (1, 3, 12, 24, 50, 100, 200) if n * median <= MOST_CONTEXT])
    return [Request(queries, _length(rng, median, 131072)) for _ in range(count)]


def _verify(rng: random.Random) -> list[Request]:
    return _decode(rng, queries=rng.randint(2, LONGEST_DECODE))


def _prefill(rng: random.Random, most_requests: int = 12) -> list[Request]:
    """Fresh prompts, and chunks that follow a cached prefix."""
    count = rng.randint(1, most_requests)
    longest = MOST_PREFILL // count
    median = longest // rng.choice((2, 4, 16))
    queries = [_length(rng, median, longest) for _ in range(count)]
    return [Request(n, n + rng.choice((0, _length(rng, 3000, 32768)))) for n in queries]


def _mixed(rng: random.Random) -> list[Request]:
    return _decode(rng) + _prefill(rng, most_requests=3)


_BATCHES: dict[str, Callable[[random.Random], list[Request]]] = {
    "decode": _decode,
    "verify": _verify,
    "prefill": _prefill,
    "mixed": _mixed,
}
