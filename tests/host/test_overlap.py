"""An output that shares memory with an input gives the right result, or is refused."""

import random
from itertools import product

import pytest
import torch

from attn_backend import Batch, Limits, Plan, Problem, Scoring, attention, write_cache
from attn_backend.integrations.flash_attn import flash_attn_with_kvcache
from attn_backend.kernels.pytorch.family import TorchFamily
from attn_backend.overlap import overlap, overlaps_itself
from attn_backend.spec import FP8
from tests.devices import on_both_devices
from tests.training.oracle import ints


def random_view(memory, rng):
    typed = memory.view(rng.choice([torch.uint8, torch.float16, torch.float32]))
    shape = [rng.randint(rng.random() > 0.05, 4) for _ in range(rng.randint(0, 3))]
    strides = [rng.choice([0, 1, 1, 2, 3, 4, 5, 7, 8, 12, 16]) for _ in shape]
    return typed.as_strided(shape, strides, rng.randint(0, 12))


def every_byte(view):
    starts = (
        view.data_ptr() + view.itemsize * sum(map(int.__mul__, index, view.stride()))
        for index in product(*map(range, view.shape))
    )
    return [start + byte for start in starts for byte in range(view.itemsize)]


def test_the_answers_are_those_of_listing_every_byte():
    memory, rng, seen = torch.empty(1024, dtype=torch.uint8), random.Random(0), set()
    for _ in range(3000):
        a, b = random_view(memory, rng), random_view(memory, rng)
        ours, theirs = every_byte(a), every_byte(b)
        answers = overlap(a, b), overlaps_itself(a)
        assert answers == (not set(ours).isdisjoint(theirs), len(set(ours)) < len(ours))
        seen.add(answers)
    assert len(seen) == 4


def draw(*shape, device="cpu", dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.randn(shape).to(device, dtype)


@on_both_devices
@pytest.mark.parametrize(
    "first_row", [0, 700, 1400, 350, 1], ids=["q", "k", "v", "between", "shifted"]
)
def test_attention_into_its_own_inputs(first_row, device):
    memory = draw(1, 2100, 2, 64, device=device)
    q, k, v = memory.split(700, dim=1)
    expected, out = attention(q, k, v, causal=True), memory[:, first_row : first_row + 700]
    assert attention(q, k, v, causal=True, out=out) is out
    assert torch.equal(out, expected)


def test_rows_of_no_request_survive_in_an_out_that_is_an_input():
    q, k, v = draw(3, 32, 2, 8)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints([0, 24]))
    expected = attention(q, k, v, **lengths, out=v.clone())
    assert torch.equal(attention(q, k, v, **lengths, out=v), expected)


def test_attention_over_its_own_sinks():
    q, k, v, out = draw(4, 1, 300, 2, 8)
    expected = attention(q, k, v, causal=True, sinks=out[0, 0, 0, :2])
    assert torch.equal(attention(q, k, v, causal=True, sinks=out[0, 0, 0, :2], out=out), expected)


def test_an_out_whose_rows_overlap_is_refused():
    q, k, v = draw(3, 1, 5, 2, 8)
    with pytest.raises(ValueError, match=r"out .* overlap"):
        attention(q, k, v, out=draw(80).as_strided(q.shape, (80, 8, 4, 1)))


@pytest.fixture
def plan():
    dtypes = dict.fromkeys(("q_dtype", "kv_dtype", "out_dtype"), torch.float32)
    problem = Problem(q_heads=2, kv_heads=2, head_size=8, value_size=8, window=(-1, 0), **dtypes)
    plan = Plan(problem, Limits(requests=1, tokens=300), "cpu")
    plan.update(Batch(requests=1, padded_queries=300, padded_keys=300))
    return plan


SCORING = Scoring(softmax_scale=0.3)


@pytest.mark.parametrize("output", ["out", "lse"])
@pytest.mark.parametrize("victim", range(3), ids="qkv")
def test_a_plan_notices_an_overlap_in_shapes_that_it_has_accepted(plan, output, victim):
    inputs = draw(3, 1, 300, 2, 8, dtype=torch.float32)
    expected = {"out": torch.empty(1, 300, 2, 8), "lse": torch.empty(1, 2, 300)}
    plan.run(*inputs, SCORING, **expected)
    results = {name: torch.empty_like(x) for name, x in expected.items()}
    results[output] = inputs[victim].flatten()[: results[output].numel()].view_as(results[output])
    plan.run(*inputs, SCORING, **results)
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


def test_a_plan_refuses_an_lse_inside_out(plan):
    inputs, out = draw(3, 1, 300, 2, 8, dtype=torch.float32), torch.zeros(1, 300, 2, 8)
    with pytest.raises(ValueError, match="out and lse share memory"):
        plan.run(*inputs, SCORING, out=out, lse=out.flatten()[-600:].view(1, 2, 300))
    assert not out.any()


def test_interleaved_views_reach_the_kernel_uncopied(plan, monkeypatch):
    q, k, v, out = draw(1, 300, 4, 2, 8, dtype=torch.float32).unbind(2)
    seen = []
    monkeypatch.setattr(plan._schedule, "run", lambda operands, scoring: seen.append(operands.out))
    plan.run(q, k, v, SCORING, out=out)
    assert len(seen) == 1 and seen[0] is out


@on_both_devices
def test_tokens_move_within_a_cache_that_holds_k_and_v_side_by_side(device):
    cache = draw(64, 16, 2, 128, device=device)
    expected = cache.flatten(0, 1).roll(1, 0).view_as(cache)
    slots = torch.arange(1, 1025, device=device) % 1024
    write_cache(*cache.flatten(0, 1).chunk(2, -1), *cache.chunk(2, -1), slots)
    assert torch.equal(cache, expected)


def test_a_family_never_gets_tokens_that_lie_in_a_cache(monkeypatch):
    writes, (keys, values) = [], draw(2, 3, 16, 2, 8)
    monkeypatch.setattr(TorchFamily, "write_cache", lambda self, write: writes.append(write))
    write_cache(values[0], keys[1], keys, values, torch.arange(16))
    assert not any(overlap(x, cache) for x in writes[0][:2] for cache in (keys, values))


@pytest.mark.parametrize("copied", [False, True])
def test_a_latent_cache_takes_values_that_are_the_keys_leading_columns(copied):
    key, cache = draw(16, 1, 24), torch.zeros(1, 16, 1, 24, dtype=torch.bfloat16)
    value = key[..., :16].clone() if copied else key[..., :16]
    write_cache(key, value, cache, cache[..., :16], torch.arange(16))
    assert torch.equal(cache[0], key)


def test_caches_that_would_overwrite_each_other_are_refused():
    (key, value), slots = draw(2, 16, 1, 8), torch.arange(16)
    cache = torch.zeros(3, 16, 1, 8, dtype=torch.bfloat16)
    small = cache.to(FP8)
    for call in (
        lambda: write_cache(key, value, cache, cache, slots),
        lambda: write_cache(key, key, cache[:2], cache[1:], slots),
        lambda: write_cache(key, key, small, small, slots, k_descale=torch.tensor(2.0)),
    ):
        with pytest.raises(ValueError, match="key_cache and value_cache share memory"):
            call()
    assert not cache.any() and not small.float().any()


def test_an_append_does_not_overwrite_its_own_queries():
    caches, (k, v) = draw(2, 1, 16, 2, 8), draw(2, 1, 3, 2, 8) + 1
    q = caches[0, :, 4:7]
    expected = flash_attn_with_kvcache(q.clone(), *caches.clone(), k, v, cache_seqlens=4)
    assert torch.equal(flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=4), expected)
