"""Choose the kernel family for a card and a problem, and its backward pass and indexer."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.cuda.generic import AMPERE, PASCAL, TURING, VOLTA, GenericFamily
from attn_backend.kernels.cuda.indexer import CudaIndexer
from attn_backend.kernels.cuda.sm90 import HopperFamily
from attn_backend.kernels.cuda.variant import Target
from attn_backend.kernels.debug import checked_if_asked
from attn_backend.kernels.fallback import warn_fallback
from attn_backend.kernels.family import Family
from attn_backend.kernels.gradients import Backward
from attn_backend.kernels.indexer import Indexer
from attn_backend.kernels.pytorch import TorchFamily
from attn_backend.kernels.pytorch.indexer import TorchIndexer
from attn_backend.kernels.triton import TritonFamily
from attn_backend.kernels.triton import family as triton
from attn_backend.spec import Card, Problem, check_scale

KERNEL_VARIABLE = "ATTN_BACKEND_KERNEL"


@dataclass(frozen=True)
class _Row:
    family: Family
    needs: str
    runs_on: Callable[[Card], bool]

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if not self.runs_on(card):
            return f"it needs {self.needs}"
        return self.family.refusal(card, problem)


def _nvidia(least: int, most: int = 999) -> Callable[[Card], bool]:
    return lambda card: (
        card.vendor == "nvidia" and least <= 10 * card.capability[0] + card.capability[1] <= most
    )


# Fastest first. The first family that runs on the card and accepts the problem serves it.
_TABLE = (
    _Row(HopperFamily(), "an NVIDIA sm_90 card", _nvidia(90, 90)),
    _Row(GenericFamily(AMPERE), "an NVIDIA card from sm_80 on", _nvidia(80)),
    _Row(GenericFamily(TURING), "an NVIDIA card from sm_75 on", _nvidia(75)),
    _Row(GenericFamily(VOLTA), "an NVIDIA card from sm_70 to sm_90", _nvidia(70, 90)),
    _Row(GenericFamily(PASCAL), "an NVIDIA card from sm_60 on", _nvidia(60)),
    _Row(TritonFamily(), triton.NEEDED_CARD, triton.runs_on),
    _Row(TorchFamily(), "any device", lambda card: True),
)
FAMILIES = {row.family.name: row.family for row in _TABLE}


@dataclass(frozen=True)
class Support:
    """Which family serves a problem, and why those ahead of it do not."""

    family: str | None
    refusals: dict[str, str]
    """The cause, by family name."""

    def __str__(self) -> str:
        return "; ".join(f"not {name}: {cause}" for name, cause in self.refusals.items())


def families_on(card: Card) -> list[str]:
    """The families that run on `card`, fastest first."""
    return [row.family.name for row in _TABLE if row.runs_on(card)]


def support(
    card: Card,
    problem: Problem,
    kernel: str | None = None,
    *,
    softmax_scale: float | torch.Tensor | None = None,
) -> Support:
    """What `select` would decide, without raising or logging."""
    forced = forced_family(kernel)
    rows = [row for row in _TABLE if forced in (None, row.family.name)]
    if not rows:
        return Support(None, {str(forced): f"no such family; choose from {', '.join(FAMILIES)}"})
    if softmax_scale is not None:
        try:
            check_scale(softmax_scale)
        except (TypeError, ValueError) as error:
            return Support(None, {row.family.name: str(error) for row in rows})

    refusals: dict[str, str] = {}
    for row in rows:
        cause = row.refusal(card, problem)
        if cause is None:
            return Support(row.family.name, refusals)
        refusals[row.family.name] = cause
    return Support(None, refusals)


def select(card: Card, problem: Problem, kernel: str | None = None) -> Family:
    """The fastest family that serves `problem`, or the one that `kernel` or the variable forces."""
    verdict = support(card, problem, kernel)
    if verdict.family is None:
        source = KERNEL_VARIABLE if kernel is None else "kernel"
        cause = "; ".join(verdict.refusals.values())
        raise ValueError(
            f"{source}={forced_family(kernel)!r} cannot serve this problem: {cause}. "
            f"Leave {source} unset to take the fastest family that can."
        )
    if verdict.refusals and card.vendor != "cpu":
        _warn_if_slower(card, verdict.family, verdict.refusals)
    return checked_if_asked(FAMILIES[verdict.family])


def select_backward(card: Card, problem: Problem, kernel: str | None = None) -> Backward:
    """That of the family which serves `problem`.

    A ring's forward pass may have run on other kernels, so a forced family's refusal is no error.
    """
    return FAMILIES[_backward_family(card, problem, forced_family(kernel))].backward(card, problem)


@lru_cache(maxsize=256)  # Every layer of every step asks.
def _backward_family(card: Card, problem: Problem, forced: str | None) -> str:
    return support(card, problem, forced).family or TritonFamily.name


def indexer_for(family: str, device: torch.device, heads: int) -> Indexer:
    """The indexer for attention on `family`. Triton has none, so it takes the fastest family's."""
    card = describe(device)
    chosen = FAMILIES[families_on(card)[0] if family == TritonFamily.name else family]
    if isinstance(chosen, CudaFamily):
        return CudaIndexer(chosen.target(card), device, heads)
    return TorchIndexer()


def cuda_target(device: torch.device) -> Target | None:
    """For a kernel beside attention. None unless the forced or the fastest family is CUDA."""
    card = describe(device)
    available = families_on(card)
    name = forced_family(None) or available[0]
    family = FAMILIES[name] if name in available else None
    return family.target(card) if isinstance(family, CudaFamily) else None


def _warn_if_slower(card: Card, family: str, refusals: dict[str, str]) -> None:
    """Name the card's first choice. Where that is the last resort, name what would precede it."""
    passed_over = [name for name in families_on(card)[:1] if name != family]
    if family == TorchFamily.name and TritonFamily.name not in passed_over:
        passed_over.append(TritonFamily.name)
    if passed_over:
        warn_fallback(
            f"{family} family",
            "; ".join(f"not {name}: {refusals[name]}" for name in passed_over),
            f"Meet that need for full speed, or accept this one with {KERNEL_VARIABLE}={family}",
        )


def forced_family(kernel: str | None) -> str | None:
    return (os.environ.get(KERNEL_VARIABLE) or None) if kernel is None else kernel
