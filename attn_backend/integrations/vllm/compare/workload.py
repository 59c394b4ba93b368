"""The batches that both engines run, cut to what the model and its cache can hold."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from attn_backend.integrations.vllm.compare import CompareError

Tokens = list[int]

_CACHE_SHARE = 0.75  # The rest is for partly filled pages, and for a rival with a smaller cache.
_LEAST_SHARED = 0.1
_OWN_PART = 8  # With a grafted prefix, a prompt keeps one token in this many.


class Sizes(NamedTuple):
    """None leaves a size to `choose`."""

    batch_size: int | None = None
    input_len: int | None = None
    output_len: int | None = None


class Room(NamedTuple):
    """What an engine can take."""

    vocabulary: int
    request_tokens: int
    requests: int
    cache_tokens: float


@dataclass(frozen=True)
class Workload:
    separate: list[Tokens]
    """Each runs under a cache salt of its own, so that none shares a page."""
    shared: list[Tokens]
    output_len: int

    @property
    def typical(self) -> Tokens:
        return sorted(self.separate, key=len)[len(self.separate) // 2]


def choose(asked: Sizes, usual: Sizes, room: Room, own: Mapping[str, Tokens]) -> Workload:
    """`own` has the user's prompts by their place. A `usual` size shrinks to fit, but no other."""
    assert usual.batch_size and usual.input_len and usual.output_len
    output_len = asked.output_len or max(min(usual.output_len, room.request_tokens // 4), 2)
    wanted = asked.batch_size or min(usual.batch_size, room.requests)
    budget = room.cache_tokens * _CACHE_SHARE
    if own:
        for place, prompt in own.items():
            _check_length(f"{place}: its", len(prompt), output_len, room)
        prompts = list(own.values())[:wanted]
    else:
        longest = min(usual.input_len, min(room.request_tokens, budget / 2) - output_len)
        length = asked.input_len or max(int(longest), 1)
        _check_length("a prompt's", length, output_len, room)
        prompts = _random_prompts(min(wanted, room.requests), length, room.vocabulary)

    totals = accumulate(len(prompt) + output_len for prompt in prompts)
    fitting = max(sum(total <= budget for total in totals), 1)
    for most, cause in (
        (len(own) or wanted, "the file has"),
        (room.requests, "--max-num-seqs allows"),
        (fitting, "the cache has room for"),
    ):
        if asked.batch_size and asked.batch_size > most:
            raise CompareError(f"--batch-size is {asked.batch_size}, but {cause} only {most}")
    prompts = prompts[:fitting]
    shared = prompts if shared_fraction(prompts) >= _LEAST_SHARED else _grafted(prompts)
    return Workload(prompts, shared, output_len)


def shared_fraction(prompts: Sequence[Tokens]) -> float:
    """Of all tokens, those that lie in a prefix which another prompt has too."""
    common = [0, *(_common_length(*pair) for pair in pairwise(sorted(prompts))), 0]
    return sum(map(max, pairwise(common))) / sum(map(len, prompts))


def _common_length(first: Tokens, second: Tokens) -> int:
    unequal = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


def _check_length(whose: str, length: int, output_len: int, room: Room) -> None:
    if length + output_len > room.request_tokens:
        raise CompareError(
            f"{whose} {length} tokens and {output_len} more exceed the engine's limit of "
            f"{room.request_tokens}; shorten it, lower --output-len or raise --max-model-len"
        )


def _random_prompts(count: int, length: int, vocabulary: int) -> list[Tokens]:
    ordinary = range(vocabulary // 10, vocabulary // 2)  # Special tokens lie at either end.
    generator = random.Random(0)
    return [generator.choices(ordinary, k=length) for _ in range(count)]


def _grafted(prompts: Sequence[Tokens]) -> list[Tokens]:
    """Prompts of the same lengths, which begin as the longest does and end as they did."""
    longest = max(prompts, key=len)
    cuts = (len(prompt) - max(len(prompt) // _OWN_PART, 1) for prompt in prompts)
    return [longest[:cut] + prompt[cut:] for prompt, cut in zip(prompts, cuts, strict=True)]
