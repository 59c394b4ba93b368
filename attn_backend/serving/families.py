"""What an engine asks about the kernel family that would serve a layer."""

from __future__ import annotations

from attn_backend.kernels.pytorch import TorchFamily
from attn_backend.kernels.selection import FAMILIES, KERNEL_VARIABLE, support
from attn_backend.spec import Card, Problem


def missing_kernel(card: Card, problem: Problem) -> str | None:
    """Why a GPU would be left with the `torch` family, which is slow and cannot be captured."""
    verdict = support(card, problem)
    if verdict.family != TorchFamily.name or card.vendor == "cpu":
        return None
    causes = "; ".join(f"{name}: {cause}" for name, cause in verdict.refusals.items())
    return causes or f"{KERNEL_VARIABLE}=torch"


def multiplies_in_fp8(card: Card, problem: Problem) -> bool:
    """Whether `problem`'s FP8 q buys faster products. If not, it only adds error and a launch."""
    name = support(card, problem).family
    return name is not None and FAMILIES[name].multiplies_in_fp8(card, problem)
