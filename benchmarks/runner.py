"""The form in which a contender is timed, and attn_backend in that form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from attn_backend.keywords import new_lse
from attn_backend.plan import Plan
from attn_backend.spec import Batch, Limits, Problem, Scoring
from benchmarks.cases import Case
from benchmarks.inputs import Inputs


@dataclass(frozen=True)
class Runner:
    """One contender at one setting, already planned for a case's inputs."""

    setting: str
    attend: Callable[[int], object]
    """Attend over the input set with this index, into `out` at that index."""
    out: torch.Tensor  # [sets, tokens, q_heads, value_size]
    plan: Callable[[], object] | None = None
    """Repeat the planning that a step needs once, if there is any."""


def our_plan(case: Case, device: torch.device | str) -> Plan:
    layer = case.layer
    problem = Problem(
        q_heads=layer.q_heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        value_size=layer.value_size,
        q_dtype=case.dtype,
        kv_dtype=case.dtype,
        out_dtype=case.out_dtype,
        page_size=case.page_size,
        window=layer.reach,
        latent=layer.latent,
    )
    limits = Limits(requests=len(case.requests), tokens=case.tokens, query_len=case.longest_query)
    return Plan(problem, limits, device, kernel=case.kernel)


def our_runner(inputs: Inputs, plan: Plan | None = None) -> Runner:
    """Pass a `plan` to try other limits or another family."""
    if plan is None:
        plan = our_plan(inputs.case, inputs.device)
    batch = Batch(
        requests=len(inputs.case.requests),
        cu_seqlens_q=inputs.cu_seqlens_q,
        **inputs.key_layout,
    )
    scoring = Scoring(
        softmax_scale=inputs.case.layer.scale,
        request_scales=torch.ones(batch.requests, device=inputs.device),  # as the plugin passes
        sinks=inputs.sinks,
        q_descale=inputs.descale,
        k_descale=inputs.descale,
        v_descale=inputs.descale,
    )
    out = inputs.new_output()
    lse = new_lse(out[0]) if inputs.case.lse else None
    plan.update(batch)
    return Runner(
        setting=plan.family,
        attend=lambda index: plan.run(*inputs.qkv(index), scoring, out=out[index], lse=lse),
        out=out,
        plan=lambda: plan.update(batch),
    )
