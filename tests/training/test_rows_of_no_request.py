"""Rows before the first request and after the last are 0 and -inf in what we allocate."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_backend import attention
from attn_backend.integrations.flash_attn import flash_attn_varlen_func
from attn_backend.nn import AttentionConfig, NativeCore
from tests.devices import on_both_devices
from tests.training.oracle import ints

CONFIG = AttentionConfig(q_heads=2, kv_heads=2, head_size=64, causal=False)
SPARE = [*range(4), *range(24, 32)]


@pytest.fixture(autouse=True)
def _old_memory_holds_nan(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **keywords):
        tensor = new_empty(*arguments, **keywords)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def packed(q, k, v, edges, **options):
    return attention(q, k, v, cu_seqlens_q=edges, cu_seqlens_k=edges, return_lse=True, **options)


def paged(q, k, v, edges):
    keys = {"block_table": ints([[0, 1]], q.device), "seqused_k": edges[1:], "leftpad_k": edges[:1]}
    k, v = (x.unflatten(0, (2, 16)) for x in (k, v))
    return attention(q, k, v, cu_seqlens_q=edges, return_lse=True, **keys)


def varlen(q, k, v, edges):
    return flash_attn_varlen_func(q, k, v, edges, edges, 20, 20, return_attn_probs=True)[:2]


def native(q, k, v, edges):
    return NativeCore(CONFIG)(q, k, v, cu_seqlens=edges), None


def draw(device):
    torch.manual_seed(0)
    return *torch.randn(3, 32, 2, 64).to(device, torch.bfloat16), ints([4, 24], device)


@on_both_devices
@pytest.mark.parametrize("attend", [packed, paged, varlen, native])
def test_they_are_filled(attend, device):
    q, k, v, edges = draw(device)
    out, lse = attend(q, k, v, edges)
    assert not out[SPARE].any()
    assert lse is None or lse[:, SPARE].isneginf().all()
    alone = attention(*(x[None, 4:24] for x in (q, k, v)))[0]
    torch.testing.assert_close(out[4:24], alone, atol=0.02, rtol=0)


@on_both_devices
def test_a_callers_out_keeps_them_and_our_lse_is_filled(device):
    q, k, v, edges = draw(device)
    out, lse = packed(q, k, v, edges, out=torch.full_like(q, 7))
    assert (out[SPARE] == 7).all() and lse[:, SPARE].isneginf().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_plain_gradients(reentrant):
    *qkv, edges = draw("cpu")
    gradients = []
    for run in (lambda *call: checkpoint(*call, use_reentrant=reentrant), lambda f, x: f(x)):
        leaf = torch.stack(qkv).requires_grad_()
        weight = torch.ones(64, requires_grad=True)
        (run(lambda x: varlen(*x, edges)[0], leaf) * weight).sum().backward()
        gradients.append((leaf.grad, weight.grad))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
