"""`hopper`'s backward kernels, in the emulator and on a card."""

import logging
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from attn_backend import attention, autograd
from attn_backend.kernels.cuda.sm90 import backward, backward_tuning
from attn_backend.kernels.selection import select_backward
from attn_backend.kernels.triton.backward import run
from attn_backend.spec import Limits
from tests.cards import CARDS
from tests.emulator import emulating, needs_emulator
from tests.targets import assert_same_bits
from tests.training.oracle import CASES as ALL_CASES
from tests.training.oracle import GradientCase
from tests.training.test_fused_backward import problem

BF16 = torch.bfloat16
slow = partial(pytest.param, marks=pytest.mark.exhaustive)
either_order = pytest.mark.parametrize("deterministic", [True, False], ids=["ordered", "unordered"])


@pytest.fixture(autouse=True)
def _unordered_at_any_length(monkeypatch):
    monkeypatch.setattr(backward_tuning, "LEAST_UNORDERED_KEYS", 0)


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=needs_emulator),
        pytest.param("cuda", marks=pytest.mark.gpu(family="hopper")),
    ]
)
def device(request, monkeypatch):
    """In the emulator the forward pass stays with the torch family, which is quicker there."""
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setenv("ATTN_BACKEND_KERNEL", "torch")
    monkeypatch.setattr(autograd, "select_backward", lambda *problem: backward.backward)
    with emulating("sm_90", multiprocessors=3):
        yield "cpu"


def halved(name, sizes=(64, 64), **changes):
    return replace(ALL_CASES[name], dtype=BF16, sizes=sizes, alibi=False, **changes)


CASES = {
    "window": halved("window"),
    "padded": halved("padded"),
    "upper-triangle": halved("upper-triangle"),
    "long": halved("long-bfloat16", heads=(2, 1), request_scales=True),
    "softcap-odd-heads": halved("softcap-alibi", (104, 72), heads=(2, 1)),
    "full": halved("full"),
    "two-sided-128": halved("two-sided", (128, 128)),
    "padded-128": halved("padded", (128, 128)),
    "long-128": halved("long-bfloat16", (128, 128), heads=(2, 1)),
    "softcap-small-heads": halved("softcap-alibi", (24, 8)),
    "many-requests": halved("causal", lengths=((2, 3), (1, 1), (0, 2)) * 90, heads=(1, 1)),
}


@either_order
@pytest.mark.parametrize("name", [n if i < 5 else slow(n) for i, n in enumerate(CASES)])
def test_gradients_match_the_reference(device, name, deterministic):
    CASES[name].check(device, partial(attention, deterministic=deterministic))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(24))
def test_seeded_batches_and_masks(device, seed):
    rng = random.Random(seed)
    lengths = [0, 1, 63, 64, 65, 127, 128, 129, 256, 300, 385]
    reaches = [-1, -1, 0, 0, 1, 63, 127, 128, 200]
    GradientCase(
        (*((rng.choice(lengths), rng.choice(lengths)) for _ in range(rng.randint(0, 3))), (9, 7)),
        padded=rng.random() < 0.5,
        heads=rng.choice([(1, 1), (3, 1), (4, 2)]),
        sizes=rng.choice([(64, 64), (128, 128)]),
        dtype=BF16,
        sinks=rng.random() < 0.5,
        request_scales=rng.random() < 0.5,
        options={"window_size": (rng.choice(reaches), rng.choice(reaches))},
    ).check(device, partial(attention, deterministic=seed % 2))


def test_with_no_keys_only_the_sinks_get_a_gradient(device):
    q, k = (torch.ones(1, n, 2, 64, dtype=BF16, device=device, requires_grad=True) for n in (5, 0))
    sinks = torch.zeros(2, device=device, requires_grad=True)
    out, lse = attention(q, k, k, sinks=sinks, return_lse=True)
    (out.sum() + lse.sum()).backward()
    assert not q.grad.any() and sinks.grad.tolist() == [5, 5]


def repeated(device, times, **options):
    torch.manual_seed(0)
    q, d_out = torch.randn(2, 1, 130, 2, 64, dtype=BF16).to(device)
    k, v = torch.randn(2, 1, 900, 1, 64, dtype=BF16).to(device)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, **options)
    return [torch.autograd.grad(out, leaves, d_out, retain_graph=True) for _ in range(times)]


def test_gradients_have_the_same_bits_on_every_run(device):
    first, *others = repeated(device, 3)
    for again in others:
        for name, got, wanted in zip("qkv", again, first, strict=True):
            assert_same_bits(got, wanted, f"the gradient of {name}")


def test_few_keys_keep_the_ordered_kernels(monkeypatch):
    monkeypatch.undo()
    limits = Limits(requests=1, tokens=8192)

    def pays(keys, window=(-1, 0), **bounds):
        k = torch.empty(keys, 1, 64, device="meta")
        layer = replace(problem(64), window=window)
        return backward_tuning.unordered_pays(layer, replace(limits, **bounds), k)

    assert pays(8192)
    assert not (pays(1024) or pays(8192, window=(127, 0)) or pays(8192, key_len=1024))


def test_torchs_switch_and_batch_invariance_overrule_unordered_sums(device, monkeypatch):
    asked, load = [], backward._load
    monkeypatch.setattr(backward, "_load", lambda *key: asked.append(key[1]) or load(*key))
    repeated(device, 1, deterministic=False)
    repeated(device, 1, deterministic=False, batch_invariant=True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    repeated(device, 1, deterministic=False)
    assert asked == [False, True, True]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"head_size": 256}, "at most 128"), ({"head_size": 64, "dtype": torch.float16}, "bfloat16")],
)
def test_what_they_do_not_take_goes_to_triton_with_a_warning(changes, cause, caplog):
    with caplog.at_level(logging.WARNING):
        assert select_backward(CARDS["sm_90"], problem(128), None) is backward.backward
        assert not caplog.text
        assert select_backward(CARDS["sm_90"], problem(**changes), None) is run.backward
    assert cause in caplog.text
