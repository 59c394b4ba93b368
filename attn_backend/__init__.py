"""Attention for inference: one call, or a plan that all layers of a step share."""

from attn_backend.ops import attention, merge_states, new_cache, write_cache
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Limits, Problem, Scoring

__all__ = [
    "Batch",
    "Limits",
    "Plan",
    "Problem",
    "Scoring",
    "attention",
    "merge_states",
    "new_cache",
    "write_cache",
]
