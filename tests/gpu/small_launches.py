"""Small launches of each kernel, for compute-sanitizer to watch.

    python -m tests.gpu.small_launches FAMILY DEVICE [SCENARIO...]

Most inputs and expected results are made on the CPU, since the sanitizer slows the whole card.
Every attention scenario runs the planner too.
"""

import os
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from attn_backend import attention, write_cache
from attn_backend.integrations.flash_attn import flash_attn_with_kvcache
from attn_backend.kernels.cuda.sm90 import backward_tuning
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from attn_backend.verify.verdict import faults
from tests.families import test_fusions, test_indexer, test_rope
from tests.families import test_shared_prefixes as prefixes
from tests.targets import Target
from tests.training.oracle import CASES as GRADIENT_CASES

DECODE = Case(lengths=((1, 2500), (2, 70), (0, 0), (1, 1)), kv_heads=1, sinks=torch.float32)
MIXED = replace(DECODE, lengths=((1, 2500), (70, 300), (0, 5), (20, 2100)), num_splits=4)
LATENT = replace(DECODE, head_size=576, value_size=512, latent=True, group_size=16)
HEAD_512 = replace(DECODE, head_size=512, kv_heads=2)
SPARSE = replace(LATENT, lengths=((1, 300), (1, 70)), layout="indexed", causal=False, ragged=True)
CASES = {
    "planner": [replace(DECODE, lengths=tuple((int(i % 50 == 0), i % 40) for i in range(1100)))],
    "decode": [DECODE, replace(DECODE, layout="packed", head_size=128, group_size=16)],
    "mixed": [MIXED, replace(MIXED, layout="padded", head_size=128, ragged=True)],
    # More work items to a block than its rings have stages.
    "reuse": [replace(MIXED, lengths=((9, 20),) * 90, kv_heads=8, q_dtype=FP8)],
    "window": [replace(case, window=(127, 0)) for case in (DECODE, MIXED)],
    "fp8": [replace(case, q_dtype=FP8, descales="request") for case in (DECODE, MIXED)],
    "fp8_cache": [replace(case, kv_dtype=FP8, descales="head") for case in (DECODE, MIXED)],
    "padded": [replace(DECODE, head_size=48, kv_dtype=FP8), replace(MIXED, head_size=80)],
    "expanded": [replace(MIXED, head_size=192, value_size=128, q_dtype=FP8)],
    "mla": [LATENT, HEAD_512, replace(LATENT, kv_dtype=FP8), replace(HEAD_512, kv_dtype=FP8)],
    "mla_fp8": [replace(LATENT, q_dtype=FP8)],
    "compact": [replace(case, kv_format="int_k8v4") for case in (DECODE, MIXED)],
    "sparse": [SPARSE, replace(SPARSE, kv_format="fp8_ds_mla", group_size=128)],
}
ONLY_ON = {name: ["hopper"] for name in ("mla", "mla_fp8", "shared_mla", "rope", "backward")}
ONLY_ON |= {name: ["hopper", "ampere"] for name in ("sparse", "indexer", "fused_write")}


def check(target, case):
    inputs = replace(target, device=torch.device("cpu")).build(case)
    out, lse = inputs.to(target.device).attend(target.family)
    found = faults(inputs, out.cpu(), lse.cpu(), target.family)
    assert not found, found


def shared_prefixes(target, **shape):
    case = prefixes.tree(target, [(1, 160), (70, 0)], **shape)
    check(target, case)
    plan, _ = prefixes.planned(target, target.build(case))
    assert plan.saved_keys() > 0


def shared_mla(target):
    shared_prefixes(target, **prefixes.MLA)


def cache_write(target):
    device = target.device
    for dtype in (target.half, FP8):
        tokens = torch.arange(1, 5, dtype=target.half).view(4, 1, 1).repeat(1, 3, 64)
        caches = [torch.zeros(2, 16, 3, 64).to(dtype).to(device) for _ in range(2)]
        slots = torch.tensor([31, -1, 0, 17], device=device)
        write_cache(tokens.to(device), tokens.to(device), *caches, slots, kernel=target.family)
        expected = torch.zeros(32, 3, 64)
        expected[[31, 0, 17]] = tokens[[0, 2, 3]].float()
        assert all(cache.cpu().float().flatten(0, 1).equal(expected) for cache in caches), dtype


def fused_write(target):
    for kv_format in (None, "int_k8v4"):
        test_fusions.check_write(target, Case(lengths=test_fusions.DECODES, kv_format=kv_format))


def append(target):
    q, k, v = torch.randn(3, 2, 3, 2, 64).to(target.device, target.half)
    caches = torch.zeros(2, 4, 16, 2, 64, dtype=target.half, device=target.device)
    table, lengths = target.ints([[0, 1], [2, 3]]), target.ints([14, 29])
    flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)
    stored = caches[0].cpu().flatten(0, 1)[[14, 15, 16, 61, 62, 63]]
    assert stored.equal(k.cpu().flatten(0, 1))


def indexer(target):
    with pytest.MonkeyPatch.context() as patch:
        test_indexer.test_the_best_keys_are_listed_in_order_and_found_in_their_pages(
            target, [3000, 0, 17, 18_001], 100, patch
        )


def rope(target):
    dtypes = torch.bfloat16, torch.float32
    test_rope.test_each_pair_turns_by_its_positions_angle(target, *dtypes, 64, 8, 1)


def backward(target):
    backward_tuning.LEAST_UNORDERED_KEYS = 0
    for size, deterministic in product((64, 128), (True, False)):
        case = replace(GRADIENT_CASES["padded"], sizes=(size, size), dtype=torch.bfloat16)
        case.check(target.device, partial(attention, deterministic=deterministic))


SCRIPTED = shared_prefixes, shared_mla, cache_write, fused_write, append, indexer, rope, backward
OTHERS = {scenario.__name__: scenario for scenario in SCRIPTED}
SCENARIOS = [*CASES, *OTHERS]


def main(family, device, *scenarios):
    os.environ["ATTN_BACKEND_KERNEL"] = family
    target = Target(family, torch.device(device))
    for scenario in scenarios or SCENARIOS:
        if family not in ONLY_ON.get(scenario, [family]):
            continue
        print(scenario, flush=True)
        if scenario in OTHERS:
            OTHERS[scenario](target)
        else:
            for case in CASES[scenario]:
                check(target, case)
    print("finished", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
