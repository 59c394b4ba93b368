"""Learn which kernels some code would load on a card, by running it on the CPU.

In a rehearsal the CPU is described as that card, and a kernel is noted where it would be loaded.
Nothing can be launched. It lasts as long as the process, since cards and kernels are memoised.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from attn_backend.spec import Card


class Wanted(NamedTuple):
    label: str
    compile: Callable[[], object]
    """Leaves the kernel in the disk cache."""


@dataclass(frozen=True)
class Rehearsal:
    card: Card
    kernels: dict[Hashable, Wanted] = field(default_factory=dict)
    """By source."""


current: Rehearsal | None = None


def begin(card: Card) -> Rehearsal:
    global current
    current = Rehearsal(card)
    return current
