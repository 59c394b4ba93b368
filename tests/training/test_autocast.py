"""Under autocast every way in casts as SDPA does, and a cache is never copied."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_backend import attention, merge_states, write_cache
from attn_backend.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from attn_backend.nn import AttentionConfig, AttentionLayer, FlashCore, NativeCore, SdpaCore
from attn_backend.spec import FP8
from tests.devices import on_both_devices
from tests.training import flash_stand_ins
from tests.training.oracle import TOLERANCE, assert_near, edges, ints

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CONFIG = AttentionConfig(q_heads=2, kv_heads=2, head_size=64, causal=False)


def varlen(q, k, v):
    cu_seqlens = edges([9], q.device)
    return flash_attn_varlen_func(q[0], k[0], v[0], cu_seqlens, cu_seqlens, 9, 9)[None]


def sdpa(*qkv):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def compiled(*qkv):
    torch.compiler.reset()
    return torch.compile(attention, fullgraph=True, backend="aot_eager")(*qkv)


def assert_like_sdpa(attend, device, dtypes=(FP32, FP32, BF16), autocast=BF16):
    torch.manual_seed(0)
    leaves = [torch.randn(1, 9, 2, 64).to(device, dtype).requires_grad_() for dtype in dtypes]
    seed = torch.randn(1, 9, 2, 64).to(device, autocast)
    with torch.autocast(device, autocast):
        outs = attend(*leaves), sdpa(*leaves)
        with torch.no_grad():
            assert_near(attend(*leaves), outs[0], TOLERANCE[BF16], "out without a gradient")
    results = [(out, *torch.autograd.grad(out, leaves, seed)) for out in outs]
    for name, ours, theirs in zip(("out", "d_q", "d_k", "d_v"), *results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 2 * TOLERANCE[BF16], name)


@on_both_devices
@pytest.mark.parametrize(
    "attend",
    [attention, compiled, flash_attn_func, varlen, NativeCore(CONFIG), SdpaCore(CONFIG)],
    ids=["attention", "compiled", "flash", "varlen", "native", "sdpa"],
)
def test_mixed_inputs_give_sdpas_output_and_gradients(attend, device):
    assert_like_sdpa(attend, device)


@pytest.mark.parametrize("autocast", [BF16, FP16])
@pytest.mark.parametrize("dtypes", [(FP32,) * 3, (FP16,) * 3, (BF16, FP16, FP32)], ids=str)
def test_every_float_takes_autocasts_dtype(dtypes, autocast):
    assert_like_sdpa(attention, "cpu", dtypes, autocast)


def test_the_flash_core_casts_for_its_provider(monkeypatch):
    flash_stand_ins.install(monkeypatch)
    assert_like_sdpa(FlashCore(CONFIG), "cpu")


def test_a_layer_trains_with_a_float32_rotation():
    torch.manual_seed(0)
    layer = AttentionLayer(24, NativeCore(replace(CONFIG, sinks=True)))
    hidden, turn = torch.randn(2, 9, 24), torch.rand(9, 1, 64)
    gradients = []
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            out = layer(hidden, rotate=lambda q, k: (q * turn, k * turn))
            assert out.dtype == (BF16 if enabled else FP32)
            gradients.append(torch.autograd.grad(out.float().square().sum(), layer.parameters()))
    for mixed, exact in zip(*gradients, strict=True):
        assert_near(mixed, exact, 0.05, "a gradient")


@pytest.mark.parametrize(
    ("stored", "computed"), [(BF16, BF16), (FP16, FP16), (FP32, FP32), (FP8, BF16)], ids=str
)
def test_a_paged_cache_keeps_its_dtype_and_q_follows(stored, computed):
    q, (k, v) = torch.randn(3, 4, 8), torch.randn(2, 5, 16, 2, 8).to(stored)
    batch = {"cu_seqlens_q": edges([3]), "block_table": ints([[4, 1]]), "seqused_k": ints([20])}
    with torch.autocast("cpu"):
        out = attention(q, k, v, **batch)
    assert out.dtype == BF16
    assert torch.equal(out, attention(q.to(computed), k, v, **batch).to(BF16))


def test_fp8_inputs_and_a_callers_out_keep_their_dtypes():
    q, k, v = torch.randn(3, 1, 9, 2, 8).to(FP8)
    out = torch.empty(q.shape)
    with torch.autocast("cpu", FP16):
        all_fp8 = attention(q, k, v)
        assert attention(q.float(), k, v, out=out) is out
    assert torch.equal(all_fp8, attention(q, k, v))
    assert torch.equal(out, attention(q.half(), k, v, out=torch.empty(q.shape)))


@pytest.mark.parametrize("stored", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("append", [False, True])
def test_decoding_casts_the_new_tokens_and_not_the_cache(stored, append):
    q, k, v = torch.randn(3, 2, 1, 2, 8)
    ours = torch.randn(2, 2, 16, 2, 8).to(stored)
    theirs, new = ours.clone(), (k, v.bfloat16()) if append else ()
    with torch.autocast("cpu"):
        out = flash_attn_with_kvcache(q, *ours, *new, cache_seqlens=5)
    new = (x.to(stored) for x in new)
    expected = flash_attn_with_kvcache(q.to(stored), *theirs, *new, cache_seqlens=5)
    assert out.dtype == BF16
    assert torch.equal(out, expected.to(BF16)) and torch.equal(ours, theirs)


@pytest.mark.parametrize("stored", [BF16, FP32, FP8], ids=str)
def test_a_cache_write_takes_a_float32_key_beside_a_bfloat16_value(stored):
    tokens = torch.randint(-8, 8, (2, 16, 2, 8)).float()
    caches = torch.zeros(2, 1, 16, 2, 8).to(stored)
    with torch.autocast("cpu"):
        write_cache(tokens[0], tokens[1].bfloat16(), *caches, torch.arange(16))
    assert torch.equal(caches[:, 0].float(), tokens)


def test_parts_of_two_dtypes_merge_in_autocasts():
    outs, lse = (
        [torch.full((3, 2, 8), 1.0), torch.full((3, 2, 8), 3.0).bfloat16()],
        torch.ones(2, 3),
    )
    with torch.autocast("cpu"):
        mixed, alike = (merge_states(parts, [lse, lse])[0] for parts in (outs, outs[:1] * 2))
    assert (mixed.dtype, alike.dtype) == (BF16, FP32) and (mixed == 2).all()
