"""A call that comes again skips its checks and its plan, and must be no less right for it."""

import threading

import pytest
import torch

from attn_backend import attention, kept_plans, reference
from attn_backend.integrations import flash_attn_kvcache
from attn_backend.jit import counters
from tests.targets import TORCH, TRITON, TUNED, emulated, on

pytestmark = on([TORCH, emulated("hopper", "sm_90"), *TUNED, TRITON])


@pytest.fixture(autouse=True)
def _as_on_the_default_stream(target, monkeypatch):
    monkeypatch.setenv("ATTN_BACKEND_KERNEL", target.family)
    torch.manual_seed(0)
    if not target.on_gpu:
        for module in (kept_plans, flash_attn_kvcache):
            monkeypatch.setattr(module, "may_keep", lambda device: True)


def normal(target, *shape):
    return torch.randn(shape).to(target.device, target.half)


def assert_right(q, k, v, **options):
    exact, _ = reference.attention(q, k, v, **options)
    torch.testing.assert_close(attention(q, k, v, **options).double(), exact, atol=0.03, rtol=0.01)


def test_each_call_sees_its_own_tensors_lengths_and_strides(target):
    for keys, lengths in ((70, None), (70, None), (300, None), (300, [9, 200]), (300, [250, 3])):
        q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, keys, 2, 64)
        options = {"sinks": target.floats(torch.randn(8).tolist())}
        options["seqused_k"] = lengths and target.ints(lengths)
        assert_right(q, k, v, **options)
        assert_right(
            q, *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)), **options
        )


def test_a_padded_call_is_planned_once(target):
    q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, 70, 2, 64)
    attention(q, k, v)
    (plan,), before = kept_plans._kept.by_kind.values(), counters.launches
    attention(q, k, v)
    assert list(kept_plans._kept.by_kind.values()) == [plan]
    assert counters.launches - before == {"torch": 0, "triton": 2}.get(target.family, 1)


def test_another_thread_or_stream_has_a_plan_of_its_own(target):
    q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, 70, 2, 64)
    thread = threading.Thread(target=attention, args=(q, k, v))
    thread.start()
    thread.join()
    if target.on_gpu:
        with torch.cuda.stream(torch.cuda.Stream()):
            attention(q, k, v)
    assert not kept_plans._kept.by_kind


def test_what_differs_from_a_known_call_is_checked(target):
    q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, 70, 2, 64)
    known = {"max_seqlen_k": 70, "num_splits": 1, "seqused_k": target.ints([5, 6])}
    attention(q, k, v, **known)
    for name, value in (
        ("max_seqlen_k", 70.0),
        ("num_splits", True),
        ("seqused_k", known["seqused_k"].long()),
        ("seqused_k", target.ints([5, 6, 7])),
    ):
        with pytest.raises((TypeError, ValueError), match=name):
            attention(q, k, v, **known | {name: value})


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("added", [1, 2])
def test_a_decode_loop_appends_each_token_in_its_place(target, paged, added):
    keys, values = normal(target, 2, 2, 32, 2, 64)
    k_cache, v_cache = keys.clone(), values.clone()
    k_cache[:, 14:] = v_cache[:, 14:] = 0
    table = target.ints([[0, 1], [2, 3]]) if paged else None
    caches = [x.view(4, 16, 2, 64) if paged else x for x in (k_cache, v_cache)]
    for start in range(14, 20, added):
        q, end = normal(target, 2, added, 8, 64), start + added
        new = keys[:, start:end], values[:, start:end]
        out = flash_attn_kvcache.flash_attn_with_kvcache(
            q, *caches, *new, cache_seqlens=target.ints([start] * 2), block_table=table, causal=True
        )
        exact, _ = reference.attention(q, keys[:, :end], values[:, :end], causal=True)
        torch.testing.assert_close(out.double(), exact, atol=0.03, rtol=0.01)
