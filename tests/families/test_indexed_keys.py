"""Sparse attention: each query lists the slots that it attends to."""

from dataclasses import replace

import pytest
import torch

from attn_backend import Plan, attention, new_cache, reference, write_cache
from attn_backend.kv import DS_MLA
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.families.test_fusions import resolved
from tests.targets import (
    TARGETS,
    TORCH,
    TRITON,
    assert_right,
    assert_same_bits,
    emulated,
    interpreted,
    on,
)

BF16, FP16 = torch.bfloat16, torch.float16
QUICK = [emulated("hopper", "sm_90"), emulated("ampere", "sm_86"), interpreted("sm_90")]
SERVING = [target for target in TARGETS if target.family in ("hopper", "ampere", "triton", "torch")]
REST = [target for target in SERVING if replace(target, on_request=False) not in QUICK]
on_quick = on([*QUICK, *REST])
on_all = on([*SERVING, interpreted("sm_90", on_request=True)])


def sparse(*counts, **fields):
    mla = {"head_size": 576, "value_size": 512, "latent": True, "kv_heads": 1, "group_size": 16}
    lengths = tuple((1, count) for count in counts)
    return Case(lengths=lengths, layout="indexed", causal=False, **mla | fields)


@on_quick
def test_deepseeks_rows_with_gaps_and_indices_out_of_range(target):
    target.check(sparse(200, 1, 0, 77, ragged=True, kv_format=DS_MLA, sinks=torch.float32))


@on_all
@pytest.mark.parametrize(
    "case",
    [
        sparse(130, 64, 0, 3, scale="request", page_size=1),
        sparse(1500, sinks=BF16, ragged=True, page_size=64),
        sparse(*range(0, 120, 5), ragged=True, q_dtype=FP16, group_size=8, softcap=10.0),
        sparse(300, 17, kv_dtype=FP8, descales="single", ragged=True, group_size=40),
        sparse(700, 90, kv_format=DS_MLA, group_size=128, out_dtype=torch.float32),
        sparse(400, 400, logits="sharp", ragged=True, num_splits=1),
    ],
    ids=["counts", "split", "many", "e4m3", "128_heads", "sharp"],
)
def test_every_row_format_and_feature(target, case):
    target.check(case)


@on([TORCH, TRITON, interpreted("sm_90")])
@pytest.mark.parametrize("kv_format", [None, "int_k8v4"])
def test_ordinary_heads(target, kv_format):
    shape = {"head_size": 64, "value_size": 64, "latent": False, "kv_heads": 2, "group_size": 3}
    target.check(sparse(90, 5, ragged=True, kv_format=kv_format, **shape))


@on_all
def test_a_plan_reads_the_lists_anew_at_each_run(target):
    inputs = target.build(sparse(130, 64, 20, ragged=True))
    call = resolved(inputs)
    plan = Plan(call.problem, call.limits, target.device, kernel=target.family)
    plan.update(call.batch)
    replay = target.record(lambda: plan.run(*call.operands[:3], call.scoring, out=inputs.out))
    replay()
    inputs.tensors["indices"].copy_(inputs.tensors["indices"].roll(1, 0))
    replay()
    assert_right(inputs, inputs.out, None)


@on([TORCH, TRITON, interpreted("sm_90")])
def test_deepseeks_rows_are_written_with_powers_of_two_for_scales(target):
    key = torch.randn(20, 1, 576, generator=torch.Generator().manual_seed(0))
    key *= 2.0 ** torch.arange(-4, 5).repeat_interleave(64)
    key[0] = 0
    key, shape = key.bfloat16(), {"pages": 2, "page_size": 16, "kv_heads": 1, "head_size": 576}
    caches = []
    for kernel, device in ((target.family, target.device), ("torch", "cpu")):
        k, v = new_cache(DS_MLA, **shape, device=device)
        new, slots = key.to(device), torch.arange(20, device=device)
        write_cache(new, new[..., :512], k, v, slots, kv_format=DS_MLA, kernel=kernel)
        caches.append(k.cpu().flatten(0, 1)[:20])
    assert_same_bits(*caches, "the rows")
    stored, _ = reference.decode(caches[0], caches[0], DS_MLA)
    assert torch.equal(stored[..., 512:], key[..., 512:].double())
    assert (stored - key)[..., :512].norm() < 0.03 * key[..., :512].float().norm()
    assert (caches[0][..., 512:528].view(torch.float32).frexp().mantissa == 0.5).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "no positions"),
        ({"share_prefixes": True}, "no positions"),
        ({"cu_seqlens_q": torch.tensor([0, 1, 2], dtype=torch.int32)}, "no meaning"),
        ({"indices": torch.zeros(3, 4, dtype=torch.int32)}, "needs 2 rows"),
        ({"q": torch.ones(2, 16, 576, dtype=BF16, requires_grad=True)}, "no backward pass"),
    ],
)
def test_what_cannot_apply_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        attention(**TORCH.build(sparse(4, 4)).tensors | changes)


def test_no_slot_at_all_gives_zeros():
    k = torch.empty(0, 16, 1, 64)
    out = attention(torch.ones(2, 4, 64), k, k, indices=torch.zeros(2, 8, dtype=torch.int32))
    assert not out.any()
