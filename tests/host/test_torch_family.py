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


def test_autocast_rounds_the_inputs_and_none_of_the_arithmetic():
    q = torch.randn(1, 9, 2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        inside = attention(q, q, q)
    assert inside.equal(attention(*[q.bfloat16()] * 3))


class Temporaries(TorchDispatchMode):
    """The elements of the largest result, and of all results: memory, and a stand-in for time."""

    largest = total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.largest = max(self.largest, result.numel())
            self.total += result.numel()
        return result


def test_temporaries_do_not_grow_with_the_cache_or_the_lengths():
    def largest(queries, keys):
        cache = torch.ones(1, 1, 1, 8).expand(keys, 16, 1, 8)
        q = torch.ones(queries, 64, 8)
        with Temporaries() as watch:
            attention(
                q,
                cache,
                cache,
                cu_seqlens_q=TORCH.ints([0, queries]),
                block_table=TORCH.ints([list(range(keys // 16))]),
                seqused_k=TORCH.ints([keys]),
            )
        return watch.largest

    assert largest(512, 4096) == largest(128, 1024)


@pytest.mark.parametrize(
    ("lengths", "window"),
    [
        pytest.param(lambda n: ((1, 300),) * 20 * n, (-1, -1), id="requests"),
        pytest.param(lambda n: ((1, 4000 * n),), (-1, -1), id="keys"),
        pytest.param(lambda n: ((1000 * n, 1000 * n),), (127, 0), id="windowed_prompt"),
        pytest.param(lambda n: ((1, 2000 * n), *((1, 9),) * 20 * n), (-1, -1), id="skewed"),
    ],
)
def test_ten_times_the_work_takes_about_ten_times_the_arithmetic(lengths, window):
    def total(times):
        inputs = TORCH.build(Case(lengths=lengths(times), window=window, kv_heads=1))
        with Temporaries() as watch:
            inputs.attend("torch")
        return watch.total

    assert total(10) <= 13 * total(1)
