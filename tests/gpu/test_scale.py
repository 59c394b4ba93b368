"""Sizes far beyond the usual, and calls from several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attn_backend import attention
from attn_backend.verify.case import Case
from tests.targets import EMULATED, TRITON, TUNED, assert_same_bits, on

ON_GPU = on([*TUNED, TRITON])
ANYWHERE = on([*TUNED, TRITON, *EMULATED])


@ANYWHERE
@pytest.mark.parametrize("bounded", [True, False], ids=["decode", "prefill"])
def test_4096_requests(target, bounded):
    lengths = tuple((1, 1 + number * 7 % 40) for number in range(4096))
    target.check(Case(lengths=lengths, kv_heads=1, bounded=bounded, scale="request"))


@ON_GPU
@pytest.mark.parametrize("queries", [1, 40])
def test_a_million_keys(target, queries):
    target.check(Case(lengths=((queries, 2**20),), kv_heads=1, logits="late_peak"))


@ANYWHERE
@pytest.mark.parametrize("queries", [1, 40])
def test_queries_and_results_past_2_to_the_31_elements(target, queries):
    """The second request lies that far from the first, and the memory between is never touched."""
    inputs = target.build(Case(lengths=((queries, 50),) * 2, layout="padded"))
    q, k, v = (inputs.tensors[name] for name in "qkv")
    expected = attention(q, k, v, kernel=target.family)
    memory = q.new_empty(2**31 + 2 * q.numel())
    strides = (2**31 + q.numel(), *q.stride()[1:])
    far_q, far_out = (memory.as_strided(q.shape, strides, start) for start in (0, q[0].numel()))
    attention(far_q.copy_(q), k, v, out=far_out, kernel=target.family)
    assert_same_bits(far_out, expected, "distant rows")


@ON_GPU
def test_threads_on_their_own_streams_do_not_share_scratch(target):
    cases = [Case(lengths=((1, 9000), (50, 3000)), kv_heads=1, seed=seed) for seed in range(4)]
    problems = [target.build(case) for case in cases]
    expected = [inputs.attend(target.family)[0] for inputs in problems]
    torch.cuda.synchronize()

    def repeat(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [inputs.attend(target.family)[0] for _ in range(50)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(repeat, problems))
    torch.cuda.synchronize()
    for outs, right in zip(results, expected, strict=True):
        for out in outs:
            assert_same_bits(out, right, "a call beside other threads")


@ON_GPU
def test_tensors_on_another_card_than_the_current_run_there(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    with torch.cuda.device(1):
        target.check(Case(lengths=((1, 300), (50, 300))))
