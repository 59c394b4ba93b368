"""Which kernel family serves a layer inside an engine, and how the rest are refused."""

from __future__ import annotations

import torch

from attn_backend.kernels.cards import describe
from attn_backend.kernels.family import Family
from attn_backend.kernels.pytorch import TorchFamily
from attn_backend.kernels.selection import KERNEL_VARIABLE, select, support
from attn_backend.spec import Problem

WAY_OUT = "change that setting, or drop --attention-backend so that vLLM picks another backend"
PER_REQUEST_CAUSAL = "a causal flag per request, as diffusion models set"


def refusal(cause: str) -> ValueError:
    return ValueError(f"attn_backend cannot serve {cause}; {WAY_OUT}.")


def serving_family(problem: Problem, device: torch.device) -> Family:
    """The family for `problem`. On a GPU, `torch` will not do: it is slow and breaks graphs."""
    card = describe(device)
    verdict = support(card, problem)
    if verdict.family == TorchFamily.name and card.vendor != "cpu":
        cause = "; ".join(f"{name}: {why}" for name, why in verdict.refusals.items())
        raise refusal(f"this model on {card.name} ({cause or f'{KERNEL_VARIABLE}=torch'})")
    return select(card, problem)
