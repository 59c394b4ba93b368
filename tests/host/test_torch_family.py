"""What only the `torch` family serves, and its bounds on memory."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_backend import attention
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.targets import TORCH

CASE = Case(lengths=((1, 600), (37, 90), (5, 2)), q_dtype=torch.float32, sinks=torch.float32)
RARE = {
    **{f"head_{size}": {"head_size": size} for size in (1, 72, 80, 96, 100, 512)},
    "head_192_128": {"head_size": 192, "value_size": 128},
    "head_576_512": {"head_size": 576, "value_size": 512, "kv_heads": 1, "group_size": 16},
    "head_100_bf16": {"head_size": 100, "q_dtype": torch.bfloat16, "strides": "side_by_side"},
    "page_1": {"page_size": 1},
    "page_5": {"page_size": 5, "ragged": True, "window": (11, 0)},
    "alibi": {"alibi": "head", "softcap": 5.0},
    "alibi_per_request": {"alibi": "request", "causal": False, "ragged": True, "layout": "padded"},
    "float32_on_fp8": {"kv_dtype": FP8, "descales": "request"},
}


@pytest.mark.parametrize("name", RARE)
def test_rare_shapes_and_features_match_the_reference(name):
    TORCH.check(replace(CASE, **RARE[name]))


def test_autocast_changes_no_bit():
    q = torch.randn(1, 9, 2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        inside = attention(q, q, q)
    assert inside.equal(attention(q, q, q))


class LargestTemporary(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def test_temporaries_do_not_grow_with_the_cache_or_the_lengths():
    def largest(queries, keys):
        cache = torch.ones(1, 1, 1, 8).expand(keys, 16, 1, 8)
        q = torch.ones(queries, 64, 8)
        with LargestTemporary() as watch:
            attention(
                q,
                cache,
                cache,
                cu_seqlens_q=TORCH.ints([0, queries]),
                block_table=TORCH.ints([list(range(keys // 16))]),
                seqused_k=TORCH.ints([keys]),
            )
        return watch.elements

    assert largest(512, 4096) == largest(128, 1024)
