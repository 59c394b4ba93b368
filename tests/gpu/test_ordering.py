"""A dependent launch starts early, but must not read what the kernel before it is still writing."""

import math

import pytest
import torch

from attn_backend import Batch, Limits, Plan, Problem, Scoring, write_cache
from attn_backend.spec import FP8
from tests.targets import on_tuned_families

HEADS, D, PAGE, KEYS = 8, 64, 16, 256
BF16 = torch.bfloat16
ROUNDS = (1, 2, 3, 4)


@on_tuned_families
@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("cache_dtype", [BF16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("queries", "query_len"),
    [(1, 1), (1, None), (64, None)],
    ids=["decode", "decode_in_prefill_kernel", "prefill"],
)
def test_attention_behind_a_slow_cache_write_reads_fresh_tokens(
    target, queries, query_len, cache_dtype, in_graph
):
    device, tokens = target.device, 1 << 16
    half, cache_dtype = target.half, target.dtype(cache_dtype)
    k, v = torch.zeros(2, tokens // PAGE, PAGE, HEADS, D, device=device).to(cache_dtype)
    slots = torch.arange(tokens, device=device)
    # Round n writes n everywhere. The request owns the pages that are written last.
    news = [torch.full((tokens, HEADS, D), n, dtype=half, device=device) for n in ROUNDS]
    q = torch.ones(queries, HEADS, D, device=device).to(cache_dtype)
    outs = torch.zeros(len(ROUNDS), queries, HEADS, D, dtype=half, device=device)
    lses = torch.zeros(len(ROUNDS), HEADS, queries, device=device)
    problem = Problem(
        q_heads=HEADS,
        kv_heads=HEADS,
        head_size=D,
        value_size=D,
        q_dtype=cache_dtype,
        kv_dtype=cache_dtype,
        out_dtype=half,
        page_size=PAGE,
    )
    plan = Plan(
        problem, Limits(requests=1, tokens=64, query_len=query_len), device, kernel=target.family
    )
    batch = Batch(
        requests=1,
        cu_seqlens_q=target.ints([0, queries]),
        seqused_k=target.ints([KEYS]),
        block_table=target.ints([list(range((tokens - KEYS) // PAGE, tokens // PAGE))]),
    )
    plan.update(batch)
    scoring = Scoring(softmax_scale=1 / D)

    def rounds():
        for new, out, lse in zip(news, outs, lses, strict=True):
            write_cache(new, new, k, v, slots, kernel=target.family)
            plan.run(q, k, v, scoring, out=out, lse=lse)

    replay = target.record(rounds)
    for _ in range(3):
        torch.cuda._sleep(5_000_000)  # Clock cycles in which the host queues all the rounds.
        replay() if in_graph else rounds()
        for name, seen in (("values", outs.float()), ("keys", lses - math.log(KEYS))):
            spans = torch.stack(seen.flatten(1).aminmax(dim=1), dim=1).tolist()
            assert spans == [pytest.approx([n, n], abs=0.05) for n in ROUNDS], f"stale {name}"
