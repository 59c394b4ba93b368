"""YaRN for one request: the factors that a server lists, and which of them a request gets."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

KEY = "yarn_factor"
FACTORS_KEY, BASE_LENGTH_KEY = "yarn_factors", "yarn_base_length"
NATIVE = 1.0

Asked = float | Literal["auto"] | None
"""A request's `yarn_factor`; None if it has none."""


def is_configured(options: object) -> bool:
    """Whether a server's `options` speak of YaRN at all. An empty list turns it off."""
    return isinstance(options, Mapping) and (
        options.get(FACTORS_KEY) not in (None, []) or options.get(BASE_LENGTH_KEY) is not None
    )


def temperature(factor: float) -> float:
    """What multiplies the softmax scale. The paper multiplies q and k by its root."""
    return (0.1 * math.log(factor) + 1) ** 2


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


@dataclass(frozen=True)
class Yarn:
    lengths: Mapping[float, int]
    """The tokens that each factor reaches, in the factors' order. `NATIVE` is the first."""
    base_length: int

    @classmethod
    def from_options(cls, options: Mapping[str, Any], native_length: int) -> Yarn:
        factors, base_length = options.get(FACTORS_KEY), options.get(BASE_LENGTH_KEY)
        if not (
            isinstance(factors, list | tuple)
            and all(_is_number(factor) and 1 <= factor < math.inf for factor in factors)
            and any(factor > 1 for factor in factors)
        ):
            raise ValueError(
                f"{FACTORS_KEY} must be a list of numbers above 1, such as [2, 4], not {factors!r}."
            )
        if base_length is None:
            base_length = native_length
        if type(base_length) is not int or base_length < 1:
            raise ValueError(f"{BASE_LENGTH_KEY} must be a positive integer, not {base_length!r}.")
        scaled = {float(each): int(base_length * each) for each in sorted(factors) if each > 1}
        return cls({NATIVE: native_length} | scaled, base_length)

    @property
    def longest(self) -> int:
        return max(self.lengths.values())

    def within(self, ceiling: int) -> Yarn:
        """As on a server that takes no more than `ceiling` tokens."""
        lengths = {factor: min(length, ceiling) for factor, length in self.lengths.items()}
        return Yarn(lengths, self.base_length)

    @property
    def choices(self) -> str:
        listed = ", ".join(f"{each:.15g} (up to {n} tokens)" for each, n in self.lengths.items())
        return f'The choices of {KEY} are {listed}, and "auto"; without one, it is 1.'

    def parse(self, value: Any) -> Asked:
        if value is None or value == "auto":
            return value
        if not _is_number(value) or value not in self.lengths:
            raise ValueError(f"{KEY} {value!r} is not served. {self.choices}")
        return float(value)

    def limit(self, asked: Asked) -> int:
        """The most tokens that a request can have, its output included."""
        return self.longest if asked == "auto" else self.lengths[asked or NATIVE]

    def choose(self, asked: Asked, prompt_tokens: int, output_tokens: int) -> float:
        """The factor of a request that must have room for `output_tokens`."""
        for factor in self.lengths if asked == "auto" else [asked or NATIVE]:
            if prompt_tokens + output_tokens <= self.lengths[factor]:
                return factor
        which = f"any {KEY}" if asked == "auto" else f"{KEY} {asked or NATIVE:.15g}"
        raise ValueError(
            f"A prompt of {prompt_tokens} tokens and an output of {output_tokens} are too long "
            f"for {which}. {self.choices}"
        )

    def label(self, factor: float) -> str:
        """Names the RoPE that a request's keys have. Servers may share pages but not settings."""
        return "" if factor == NATIVE else f"{KEY}={factor!r}x{self.base_length}"
