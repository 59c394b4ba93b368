"""The form in which a contender is timed, and attn_backend in that form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch

import attn_backend
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from benchmarks.method import AS_AN_ENGINE, Method


@dataclass(frozen=True)
class Runner:
    """One contender at one setting, already planned for a case's inputs."""

    setting: str
    attend: Callable[[int], object]
    """Attend over the input set with this index, into `out` at that index."""
    out: torch.Tensor  # [sets, tokens, q_heads, value_size]
    plan: Callable[[], object] | None = None
    """Repeat the planning that a step needs once, if there is any."""
    collect: Callable[[], object] = lambda: None
    """Copy the results to `out`, outside the timing, where `attend` allocates its own."""


def problem_of(case: Case, package: ModuleType = attn_backend) -> attn_backend.Problem:
    layer = case.layer
    # An older checkout has no such fields.
    shares = case.share_prefixes and case.page_size and hasattr(package.Problem, "share_prefixes")
    sparse = {"indexed": True} if layer.top_k else {}
    return package.Problem(
        q_heads=layer.q_heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        value_size=layer.value_size,
        q_dtype=case.dtype,
        kv_dtype=case.kv_dtype,
        out_dtype=case.out_dtype,
        page_size=case.page_size,
        window=layer.reach,
        latent=layer.latent,
        **(sparse or ({"share_prefixes": True} if shares else {})),
        **({"kv_format": case.kv_format} if case.kv_format else {}),
    )


def our_plan(
    case: Case,
    device: torch.device | str,
    method: Method = AS_AN_ENGINE,
    package: ModuleType = attn_backend,
) -> attn_backend.Plan:
    """`package` may be another checkout's, so only the public names are used."""
    limits = method.limits(case)
    bounds = {name: getattr(limits, name) for name in ("requests", "tokens", "query_len")}
    problem = problem_of(case, package)
    return package.Plan(problem, package.Limits(**bounds), device, kernel=case.kernel)


def our_runner(
    inputs: Inputs, plan: attn_backend.Plan | None = None, package: ModuleType = attn_backend
) -> Runner:
    """Pass a `plan` to try other limits or another family."""
    if plan is None:
        plan = our_plan(inputs.case, inputs.device, package=package)
    if inputs.indices is not None:
        batch = package.Batch(requests=inputs.case.tokens, indices=inputs.indices)
    else:
        lengths = {"cu_seqlens_q": inputs.cu_seqlens_q, **inputs.key_layout}
        batch = package.Batch(requests=len(inputs.case.requests), **lengths)
    scoring = package.Scoring(
        softmax_scale=inputs.case.layer.scale,
        request_scales=torch.ones(batch.requests, device=inputs.device),  # as the plugin passes
        sinks=inputs.sinks,
        q_descale=inputs.q_descale,
        k_descale=inputs.descale,
        v_descale=inputs.descale,
    )
    out = inputs.new_output()
    lse = None
    if inputs.case.lse:
        lse = torch.empty(inputs.case.layer.q_heads, inputs.case.tokens, device=inputs.device)
    plan.update(batch)
    return Runner(
        setting=plan.family,
        attend=lambda index: plan.run(*inputs.qkv(index), scoring, out=out[index], lse=lse),
        out=out,
        plan=lambda: plan.update(batch),
    )
