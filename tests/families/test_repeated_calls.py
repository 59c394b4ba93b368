"""A call that comes again skips its checks and its plan, and must be no less right for it."""

import threading
from itertools import count

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_backend import attention, autograd, cache_write, call, kept_plans, reference, replays
from attn_backend.integrations import flash_attn_kvcache
from attn_backend.jit import counters, recording
from attn_backend.kernels.cuda.sm90 import backward_tuning
from attn_backend.kernels.selection import FAMILIES
from attn_backend.memo import Memo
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


@pytest.fixture
def repeat(target, monkeypatch):
    """Runs `step` six times, and counts the calls that were replayed.

    A GPU's allocator gives each step the blocks of the last. Here the CPU's does too.
    """
    blocks, turn, replayed = {}, [count()], []

    def reusing(allocate):
        def again(*arguments, **options):
            new = allocate(*arguments, **options)
            return blocks.setdefault((next(turn[0]), new.shape, new.dtype), new).detach()

        return again

    class Torch:
        empty, empty_like = (
            staticmethod(reusing(getattr(torch, n))) for n in ("empty", "empty_like")
        )

        def __getattr__(self, name):
            return getattr(torch, name)

    if not target.on_gpu:
        for module in (recording, replays, autograd):
            monkeypatch.setattr(module, "torch", Torch())
        for module in (call, flash_attn_kvcache):
            for name in ("new_output", "new_lse"):
                monkeypatch.setattr(module, name, reusing(getattr(module, name)))
    real = replays._repeat
    monkeypatch.setattr(replays, "_repeat", lambda *a: replayed.append(real(*a)) or replayed[-1])

    def run(step):
        for index in range(6):
            turn[0] = count()
            step(index)
        return sum(replayed)

    return run


def is_cuda(target):
    return target.family not in ("torch", "triton")


@pytest.mark.parametrize("with_lengths", [False, True])
def test_a_replay_reads_the_present_values(target, repeat, with_lengths):
    q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, 70, 2, 64)
    sinks, lengths = target.floats([0] * 8), target.ints([5, 6])

    def step(index):
        for x in (q, k, v, sinks):
            x.normal_()
        lengths.add_(9)
        assert_right(q, k, v, sinks=sinks, seqused_k=lengths if with_lengths else None)

    assert bool(repeat(step)) == is_cuda(target)


def test_calls_that_share_a_plan_do_not_replay_on_each_others_batch(target, repeat):
    q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, 70, 2, 64)
    lengths = target.ints([5, 6])

    def step(index):
        for keys, used in ((70, None), (70, None), (70, lengths), (70, None), (20, None)):
            assert_right(q, k[:, :keys], v[:, :keys], seqused_k=used)

    assert bool(repeat(step)) == is_cuda(target)


@pytest.mark.parametrize("copied", ["q", "sinks", "seqused_k"])
def test_a_call_that_copies_an_argument_is_not_replayed(target, repeat, copied):
    q, (k, v) = normal(target, 2, 1, 8, 64), normal(target, 2, 2, 70, 2, 64)
    given = {"q": q, "sinks": target.floats([0] * 8), "seqused_k": target.ints([5, 6])}
    given[copied] = given[copied].repeat_interleave(2, -1)[..., ::2]

    def step(index):
        given[copied].add_(1)
        assert_right(k=k, v=v, **given)

    assert not repeat(step)


@pytest.mark.parametrize(("torch_writes", "paged"), [(False, False), (False, True), (True, False)])
def test_a_replayed_append_stores_the_present_token(
    target, repeat, torch_writes, paged, monkeypatch
):
    """q, k and v are one tensor, so that attention is given k's address even if no write is."""
    if torch_writes:
        monkeypatch.setattr(cache_write, "select", lambda *_: FAMILIES["torch"])
        monkeypatch.setattr(cache_write, "_families", Memo())
    keys, new = normal(target, 2, 32, 2, 64), normal(target, 2, 1, 2, 64)
    k_cache, v_cache, lengths = keys.clone(), keys.clone(), target.ints([13, 13])
    table = target.ints([[0, 1], [2, 3]]) if paged else None
    caches = [x.view(4, 16, 2, 64) if paged else x for x in (k_cache, v_cache)]

    def step(index):
        keys[:, 14 + index] = new.normal_()[:, 0]
        out = flash_attn_kvcache.flash_attn_with_kvcache(
            new, *caches, new, new, cache_seqlens=lengths.add_(1), block_table=table
        )
        exact, _ = reference.attention(new, keys[:, : 15 + index], keys[:, : 15 + index])
        torch.testing.assert_close(out.double(), exact, atol=0.03, rtol=0.01)
        assert torch.equal(k_cache, keys) and torch.equal(v_cache, keys)

    assert bool(repeat(step)) == (is_cuda(target) and not torch_writes)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_replayed_backward_pass_gives_the_present_gradients(
    target, repeat, deterministic, monkeypatch
):
    monkeypatch.setattr(backward_tuning, "LEAST_UNORDERED_KEYS", 0)
    if target.family not in ("hopper", "torch"):
        pytest.skip("its backward pass is Triton's")
    *leaves, seed = normal(target, 4, 1, 40, 2, 64).bfloat16().unbind()
    leaves = [x.clone().requires_grad_() for x in leaves]

    def step(index):
        for x in (*leaves, seed):
            x.detach().normal_()
        out = attention(*leaves, causal=True, deterministic=deterministic)
        heads_first = (x.double().transpose(1, 2) for x in leaves)
        exact = scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
        torch.testing.assert_close(
            torch.autograd.grad(out, leaves, seed),
            torch.autograd.grad(exact, leaves, seed.double()),
            atol=0.05,
            rtol=0.02,
        )

    assert (repeat(step) > 4) == is_cuda(target)  # The forward pass makes four at most.


def test_a_replayed_backward_pass_gives_the_sinks_their_present_gradient(target, repeat):
    if target.family not in ("hopper", "torch"):
        pytest.skip("its backward pass is Triton's")
    q, k, v, seed = normal(target, 4, 2, 40, 2, 64).bfloat16().unbind()
    sinks = target.floats([0, 0]).requires_grad_()

    def step(index):
        sinks.detach().normal_()
        seed.normal_()
        out = attention(q, k, v, causal=True, sinks=sinks)
        plain, lse = reference.attention(q, k, v, causal=True)
        exact = plain * (lse.mT - sinks).sigmoid()[..., None]
        wanted = torch.autograd.grad(exact, sinks, seed.double())
        torch.testing.assert_close(
            torch.autograd.grad(out, sinks, seed), wanted, atol=0.1, rtol=0.02
        )

    assert (repeat(step) > 4) == is_cuda(target)


def test_a_backward_pass_sees_the_present_values_of_a_broadcast_gradient(target, repeat):
    """Pooling over the tokens gives one. `hopper` copies it, and a replay would not copy again."""
    if target.family not in ("hopper", "torch"):
        pytest.skip("its backward pass is Triton's")
    leaves = [x.clone().requires_grad_() for x in normal(target, 3, 1, 40, 2, 64).bfloat16()]
    pooled = normal(target, 1, 1, 2, 64).bfloat16()

    def step(index):
        seed = pooled.normal_().expand(1, 40, 2, 64)
        out = attention(*leaves, causal=True)
        got = torch.autograd.grad(out, leaves, seed, retain_graph=True)
        torch.testing.assert_close(got, torch.autograd.grad(out, leaves, seed.contiguous()))

    repeat(step)
