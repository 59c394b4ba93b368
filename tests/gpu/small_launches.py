"""Small launches of each kernel, for compute-sanitizer to watch.

    python -m tests.gpu.small_launches FAMILY DEVICE [SCENARIO...]

Inputs and expected results are made on the CPU, so that the sanitizer slows only our kernels.
Every attention scenario runs the planner too.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from attn_backend import attention, write_cache
from attn_backend.kernels.cuda.sm90 import backward_tuning
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from attn_backend.verify.verdict import faults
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
SCENARIOS = [*CASES, "cache_write", "backward"]
ONLY_ON = {"mla": ["hopper"], "mla_fp8": ["hopper"], "backward": ["hopper"]}
ONLY_ON["sparse"] = ["hopper", "ampere"]


def attention_faults(case, family, device):
    inputs = Target(family, torch.device("cpu")).build(case)
    out, lse = inputs.to(device).attend(family)
    return faults(inputs, out.cpu(), lse.cpu(), family)


def cache_write_faults(dtype, family, device):
    target = Target(family, torch.device(device))
    dtype = target.dtype(dtype)
    tokens = torch.arange(1, 5, dtype=target.half).view(4, 1, 1).repeat(1, 3, 64)
    caches = [torch.zeros(2, 16, 3, 64).to(dtype).to(device) for _ in range(2)]
    slots = torch.tensor([31, -1, 0, 17], device=device)
    write_cache(tokens.to(device), tokens.to(device), *caches, slots, kernel=family)
    expected = torch.zeros(32, 3, 64)
    expected[[31, 0, 17]] = tokens[[0, 2, 3]].float()
    right = all(cache.cpu().float().flatten(0, 1).equal(expected) for cache in caches)
    return [] if right else [f"the {dtype} cache holds the wrong values"]


def main(family, device, *scenarios):
    found = []
    for scenario in scenarios or SCENARIOS:
        if family not in ONLY_ON.get(scenario, [family]):
            continue
        print(scenario, flush=True)
        if scenario == "cache_write":
            for dtype in (torch.bfloat16, FP8):
                found += cache_write_faults(dtype, family, device)
        elif scenario == "backward":
            backward_tuning.LEAST_UNORDERED_KEYS = 0
            for size, deterministic in ((64, True), (128, True), (128, False)):
                case = replace(GRADIENT_CASES["padded"], sizes=(size, size), dtype=torch.bfloat16)
                case.check(device, partial(attention, kernel=family, deterministic=deterministic))
        else:
            for case in CASES[scenario]:
                found += attention_faults(case, family, device)
    return "\n".join(found) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
