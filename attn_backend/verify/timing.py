"""Time a family on two everyday batches, for a bug report."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch

from attn_backend.plan import Plan
from attn_backend.spec import Batch, Limits, Problem, Scoring

_SECONDS = 0.2


def timings(problem: Problem, family: str, device: torch.device) -> Iterator[str]:
    """A line for decode and one for prefill. `problem` is paged and causal."""
    keys = 4096 if device.type == "cuda" else 256
    seconds = _time(problem, family, device, requests=16, queries=1, keys=keys)
    row_bytes = (problem.head_size + problem.value_size) * problem.kv_dtype.itemsize
    rate = 16 * keys * problem.kv_heads * row_bytes / seconds / 1e9
    yield f"{f'decode, 16 x {keys} keys':<28}{seconds * 1e6:>10.0f} us {rate:>8.1f} GB/s"
    seconds = _time(problem, family, device, requests=1, queries=keys, keys=keys)
    rate = keys * keys * problem.q_heads * (problem.head_size + problem.value_size) / seconds / 1e12
    yield f"{f'prefill, {keys} tokens':<28}{seconds * 1e6:>10.0f} us {rate:>8.2f} TFLOP/s"


def _time(
    problem: Problem, family: str, device: torch.device, *, requests: int, queries: int, keys: int
) -> float:
    """Seconds for one call, planning aside."""

    def normal(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    def count(end: int) -> torch.Tensor:
        return torch.arange(end, dtype=torch.int32, device=device)

    assert problem.page_size
    tokens, pages = requests * queries, requests * keys // problem.page_size
    q = normal(problem.q_dtype, tokens, problem.q_heads, problem.head_size)
    k, v = (
        normal(problem.kv_dtype, pages, problem.page_size, problem.kv_heads, size)
        for size in (problem.head_size, problem.value_size)
    )
    out = normal(problem.out_dtype, tokens, problem.q_heads, problem.value_size)
    limits = Limits(requests=requests, tokens=tokens, query_len=queries, key_len=keys)
    plan = Plan(problem, limits, device, kernel=family)
    plan.update(
        Batch(
            requests=requests,
            cu_seqlens_q=count(requests + 1) * queries,
            seqused_k=torch.full_like(count(requests), keys),
            block_table=count(pages).view(requests, -1),
        )
    )
    scoring = Scoring(softmax_scale=problem.head_size**-0.5)

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            plan.run(q, k, v, scoring, out=out)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    run(1)
    return run(max(int(_SECONDS / run(1)), 1))
