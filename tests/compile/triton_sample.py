"""Compile each key source and cache format of the `triton` family, with this Python's Triton."""

import torch
import triton

from attn_backend import Limits
from attn_backend.kernels.triton import variants
from attn_backend.kernels.triton.launch import compile_for
from attn_backend.kernels.triton.tuning import tune
from attn_backend.kv import DS_MLA, KV_FORMATS
from attn_backend.spec import FP8
from tests.cards import CARDS
from tests.compile.test_triton import BF16, layer

CARD = CARDS["sm_80"]
COMPACT = [name for name in KV_FORMATS if "fnuz" not in name]
PROBLEMS = [
    layer(BF16, BF16, 32),
    *(layer(BF16, dtype, 32, page_size=16) for dtype in (FP8, torch.float8_e5m2)),
    *(layer(BF16, torch.uint8, 32, page_size=16, kv_format=name) for name in COMPACT),
    layer(BF16, torch.uint8, 576, page_size=64, latent=True, indexed=True, kv_format=DS_MLA),
]

if __name__ == "__main__":
    for problem in PROBLEMS:
        tiling = tune(CARD, problem, Limits(requests=1, tokens=1, query_len=1))
        compile_for(variants.attention_source(CARD, problem, tiling), CARD)
        sizes = problem.head_size, problem.value_size
        write = variants.write_source(BF16, problem.kv_dtype, *sizes, True, problem.kv_format)
        compile_for(write, CARD)
    print(triton.__version__)
