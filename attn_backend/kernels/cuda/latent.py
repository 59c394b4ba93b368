"""What the kernels for MLA's latent cache have in common."""

from __future__ import annotations

from dataclasses import replace

import torch

from attn_backend.kv import DS_MLA, LATENT_SIZES
from attn_backend.spec import Problem


def has_latent_sizes(problem: Problem) -> bool:
    return (problem.head_size, problem.value_size) == LATENT_SIZES


def latent_refusal(problem: Problem) -> str | None:
    if not has_latent_sizes(problem):
        return "it takes indexed keys only in MLA's latent cache, at heads of 576 and 512"
    if not problem.latent or problem.kv_heads > 1:
        return "at heads of 576 it needs one KV head, with v a view of k's leading columns"
    if problem.kv_format == DS_MLA and not (problem.indexed and problem.q_dtype == torch.bfloat16):
        return f"it reads {DS_MLA} only through indices, and with bfloat16 queries"
    return None


def folded(problem: Problem, rows: int) -> Problem:
    """Latent query heads in groups that fit a work tile, as if each had a KV head of its own."""
    if not has_latent_sizes(problem):
        return problem
    heads = problem.q_heads
    group = max(size for size in range(1, rows + 1) if heads % size == 0)
    return replace(problem, kv_heads=heads // group)
