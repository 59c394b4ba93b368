"""Modules that take each build of flash-attn's keywords, and compute by the reference.

They show that `FlashCore` passes every option on. They say nothing about the real kernels.
"""

import sys
from types import SimpleNamespace

import torch

from attn_backend.nn import flash
from attn_backend.spec import Card
from tests.training.oracle import differentiable_reference


def _attend(q, k, v, *, max_seqlen_q, max_seqlen_k, **keywords):
    assert keywords["cu_seqlens_q"].diff().max() <= max_seqlen_q
    assert keywords["cu_seqlens_k"].diff().max() <= max_seqlen_k
    out, lse = differentiable_reference(q, k, v, **keywords)
    return out.to(q.dtype), lse.float()


def _fa2(q, k, v, *, return_attn_probs=False, **keywords):
    out, lse = _attend(q, k, v, **keywords)
    return (out, lse, torch.empty(0)) if return_attn_probs else out


def _fa3(q, k, v, *, return_attn_probs=False, **keywords):
    out, lse = _attend(q, k, v, alibi_slopes=None, **keywords)
    return (out, lse) if return_attn_probs else out


def _fa4(q, k, v, *, window_size, learnable_sink=None, return_lse=False, **keywords):
    assert -1 not in window_size
    window = [-1 if reach is None else reach for reach in window_size]
    out, lse = _attend(q, k, v, window_size=window, sinks=learnable_sink, **keywords)
    return out, lse if return_lse else None


@torch.no_grad()
def _vllm(q, k, v, *, fa_version=2, s_aux=None, return_softmax_lse=False, **keywords):
    assert fa_version == 3
    out, lse = _attend(q, k, v, sinks=s_aux, **keywords)
    return (out, lse) if return_softmax_lse else out


_BUILDS = {
    "fa2": ("flash_attn", _fa2),
    "fa3": ("flash_attn_interface", _fa3),
    "fa4": ("flash_attn.cute", _fa4),
    "vllm-fa3": ("vllm.vllm_flash_attn", _vllm),
}
NAMES = tuple(_BUILDS)


def install(monkeypatch, names=NAMES, major=9):
    """Make `names` the installed builds, on an NVIDIA card of compute capability `major`."""
    card = Card(vendor="nvidia", capability=(major, 0))
    monkeypatch.setattr(flash, "describe", lambda device: card)
    for name, (module, function) in _BUILDS.items():
        stand_in = SimpleNamespace(flash_attn_varlen_func=function) if name in names else None
        monkeypatch.setitem(sys.modules, module, stand_in)
