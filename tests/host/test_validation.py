"""Bad input is refused by name, before anything is written."""

import math

import numpy
import pytest
import torch

from attn_backend import attention, write_cache
from attn_backend.spec import FP8


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def ones(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


def floats(*shape):
    return torch.ones(shape)


def paged():
    return {
        "q": ones(3, 4, 8),
        "k": ones(5, 16, 2, 8),
        "v": ones(5, 16, 2, 8),
        "cu_seqlens_q": ints(0, 1, 3),
        "block_table": ints([1, 2], [3, 0]),
        "seqused_k": ints(20, 9),
        "out": torch.zeros(3, 4, 8, dtype=torch.bfloat16),
    }


PACKED = {"k": ones(29, 2, 8), "v": ones(29, 2, 8), "block_table": None, "seqused_k": None}
PADDED = {
    **{"q": ones(2, 3, 4, 8), "k": ones(2, 20, 2, 8), "v": ones(2, 20, 2, 8)},
    **{"cu_seqlens_q": None, "block_table": None, "out": None},
}
BAD_SCALES = (0.0, -1.0, math.nan, math.inf, 1e-50, 1e50)
BAD_CALLS = [
    ({"q": [1.0]}, TypeError, "q must be a tensor"),
    ({"q": ones(3, 4, 8, dtype=torch.float64)}, TypeError, "q is torch.float64"),
    ({"q": ones(1, 3, 4, 8)}, ValueError, "q has 4 dimensions"),
    ({"q": ones(3, 3, 8)}, ValueError, "q has 3 heads"),
    ({"q": ones(3, 4, 600)}, ValueError, "last dimension of q"),
    ({"q": ones(3, 4, 8).to(FP8)}, TypeError, "k is torch.bfloat16"),
    ({"q": ones(3, 4, 8).requires_grad_()}, ValueError, "q requires a gradient"),
    ({"k": ones(5, 16, 2, 16)}, ValueError, "k has shape"),
    ({"k": ones(5, 16, 2, 16)[..., ::2]}, ValueError, "k has strides"),
    ({"k": ones(5, 16, 2, 8, device="meta")}, ValueError, "k is on meta"),
    ({"v": ones(4, 16, 2, 8)}, ValueError, "v has shape"),
    ({"v": ones(5, 16, 2, 8).half()}, TypeError, "v is torch.float16"),
    ({"v": ones(5, 16, 2, 520)}, ValueError, "last dimension of v"),
    ({"out": ones(2, 4, 8)}, ValueError, "out has shape"),
    ({"out": ones(3, 4, 8).to(FP8)}, TypeError, "out is torch.float8"),
    ({"out": ones(1, 4, 8).expand(3, 4, 8)}, ValueError, "out is an expanded view"),
    ({"cu_seqlens_q": None}, ValueError, "block_table needs cu_seqlens_q"),
    ({"cu_seqlens_q": [0, 1, 3]}, TypeError, "cu_seqlens_q must be a tensor"),
    ({"cu_seqlens_q": ints(0, 1, 3).long()}, TypeError, "cu_seqlens_q is torch.int64"),
    ({"cu_seqlens_q": ints()}, ValueError, "cu_seqlens_q has shape"),
    ({"cu_seqlens_q": ints(0, 2, 1)}, ValueError, "cu_seqlens_q must be a running sum"),
    ({"cu_seqlens_q": ints(0, 2, 4)}, ValueError, "cu_seqlens_q runs to row 4"),
    ({"cu_seqlens_k": ints(0, 20, 29)}, ValueError, "cu_seqlens_k has no meaning"),
    (PACKED, ValueError, "needs cu_seqlens_k"),
    ({**PACKED, "cu_seqlens_k": ints(0, 20, 30)}, ValueError, "cu_seqlens_k runs to row 30"),
    ({**PADDED, "cu_seqlens_k": ints(0, 20, 40)}, ValueError, "cu_seqlens_k has no meaning"),
    ({**PADDED, "k": ones(1, 20, 2, 8)}, ValueError, "k has shape"),
    ({**PADDED, "max_seqlen_q": 2}, ValueError, "max_seqlen_q is 2"),
    ({"block_table": ints([1, 2])}, ValueError, "block_table has shape"),
    ({"block_table": ints(1, 2)}, ValueError, "block_table has shape"),
    ({"block_table": ints([1, 2], [5, 0])}, ValueError, r"block_table\[1\] names a page"),
    ({"block_table": ints([1, -1], [3, 0])}, ValueError, r"block_table\[0\] names a page"),
    ({"seqused_k": None}, ValueError, "needs seqused_k"),
    ({"seqused_k": ints(20, 9, 1)}, ValueError, "seqused_k has shape"),
    ({"seqused_k": ints(33, 9)}, ValueError, r"seqused_k\[0\] is 33"),
    ({"seqused_q": ints(1, 3)}, ValueError, r"seqused_q\[1\] is 3"),
    ({"leftpad_k": ints(-1, 0)}, ValueError, r"leftpad_k\[0\] is -1"),
    ({"max_seqlen_q": 1}, ValueError, "2 query rows, but max_seqlen_q"),
    ({"max_seqlen_k": 19}, ValueError, "20 keys, but max_seqlen_k"),
    ({"max_seqlen_k": 2**24 + 1}, ValueError, "max_seqlen_k. is 16777217"),
    ({"block_table": ints([1], [3]).repeat(1, 2**20 + 1)}, ValueError, "may have 16777216 keys"),
    ({"max_seqlen_k": torch.tensor(20)}, TypeError, "max_seqlen_k must be an int"),
    *(({"softmax_scale": x}, ValueError, "softmax_scale must be positive") for x in BAD_SCALES),
    ({"softmax_scale": torch.tensor([1, 0.0])}, ValueError, "softmax_scale must be positive"),
    ({"softmax_scale": floats(3)}, ValueError, "softmax_scale has shape"),
    ({"softmax_scale": floats()}, ValueError, "softmax_scale has shape"),
    ({"softmax_scale": ones(2)}, TypeError, "softmax_scale is torch.bfloat16"),
    ({"softmax_scale": "0.1"}, TypeError, "softmax_scale must be a float"),
    ({"softmax_scale": True}, TypeError, "softmax_scale must be a float"),
    ({"window_size": 128}, TypeError, "window_size must be a pair"),
    ({"window_size": (-2, 0)}, ValueError, "window_size is -2"),
    ({"window_size": (1.5, 0)}, TypeError, "window_size must be an int"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ({"softcap": math.nan}, ValueError, "softcap must be positive"),
    ({"softcap": None}, TypeError, "softcap must be a float"),
    ({"sinks": floats(2)}, ValueError, "sinks has shape"),
    ({"sinks": ints(1, 1, 1, 1)}, TypeError, "sinks is torch.int32"),
    ({"alibi_slopes": floats(3, 4)}, ValueError, "alibi_slopes has shape"),
    ({"q_descale": 0.5}, TypeError, "q_descale must be a tensor"),
    ({"k_descale": floats(4)}, ValueError, "k_descale has shape"),
    ({"v_descale": floats(3, 2)}, ValueError, "v_descale has shape"),
    ({"v_descale": ones(2)}, TypeError, "v_descale is torch.bfloat16"),
    *(
        ({name: torch.tensor([1, x])}, ValueError, f"{name} must be positive")
        for name in ("q_descale", "k_descale", "v_descale")
        for x in BAD_SCALES
    ),
    ({"q": ones(3, 4, 0)}, ValueError, "last dimension of q. is 0"),
    ({"v": ones(5, 16, 2, 0)}, ValueError, "last dimension of v. is 0"),
    ({"k": ones(5, 16, 0, 8)}, ValueError, "heads of k. is 0"),
    ({"q": ones(3, 4, 8).to_sparse()}, TypeError, "q is a torch.sparse_coo tensor"),
    ({"window_size": floats(2)}, TypeError, "window_size must be an int"),
    ({"window_size": ints(1, 2, 3)}, TypeError, "window_size must be a pair"),
    ({"causal": (-1, -1)}, TypeError, "causal must be a bool"),
    ({"causal": ones(3, 3, dtype=torch.bool)}, TypeError, "causal must be a bool"),
    ({"batch_invariant": "false"}, TypeError, "batch_invariant must be a bool"),
    ({"num_splits": -1}, ValueError, "num_splits is -1"),
    ({"kernel": "fastest"}, ValueError, "kernel='fastest'.*choose from"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_attention_names_the_bad_argument_and_writes_nothing(changes, error, message):
    good = paged()
    with pytest.raises(error, match=message):
        attention(**good | changes)
    assert not good["out"].any()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"q": ones(3, 8, 4).mT},
        {"q": ones(97)[1:].view(3, 4, 8)},
        {"k": ones(1281)[1:].view(5, 16, 2, 8)},
        {"k": ones(5, 16, 1, 8).expand(5, 16, 2, 8)},
        {"seqused_k": ints(20, 0, 9)[::2]},
        {"block_table": ints([1, 2], [3, 99])},
        {"sinks": torch.full((8,), -math.inf)[::2]},
        {"softmax_scale": numpy.float32(0.1), "max_seqlen_q": numpy.int64(2)},
        {"softmax_scale": 2},
        {"softmax_scale": floats(1).expand(2)},
        {"window_size": [3, 0]},
        {"window_size": ints(3, 0)},
        {"block_table": ints([1], [3]).repeat(1, 2**20 + 1), "max_seqlen_k": 20},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_attention_takes_awkward_but_valid_input(changes):
    arguments = paged() | changes
    assert attention(**arguments) is arguments["out"]
    assert arguments["out"].equal(ones(3, 4, 8))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(FP8, torch.bfloat16), (torch.float16, torch.float16), (torch.float32, torch.float32)],
)
def test_results_have_the_documented_dtypes_and_shapes(dtype, expected):
    q, k, v = (x.to(dtype) for x in (ones(2, 3, 4, 8), ones(2, 5, 2, 8), ones(2, 5, 2, 6)))
    out, lse = attention(q, k, v, return_lse=True)
    assert (out.dtype, out.shape) == (expected, (2, 3, 4, 6))
    assert (lse.dtype, lse.shape) == (torch.float32, (2, 4, 3))


BAD_WRITES = [
    ({"key": ones(1, 2, 8)}, ValueError, "key has shape"),
    ({"key": ones(2, 2, 8).half()}, TypeError, "key is torch.float16"),
    ({"value": ones(2, 3, 8)}, ValueError, "value has shape"),
    ({"key_cache": ones(48, 2, 8)}, ValueError, "key_cache has shape"),
    ({"value_cache": ones(2, 16, 2, 8)}, ValueError, "value_cache has shape"),
    ({"value_cache": ones(3, 16, 2, 8).to(FP8)}, TypeError, "value_cache is torch.float8"),
    ({"key_cache": ones(3, 16, 2, 0)}, ValueError, "key_cache has shape"),
    ({"slots": ints(0, 1)}, TypeError, "slots is torch.int32"),
    ({"slots": torch.tensor([0, 48])}, ValueError, "slots holds 48"),
    ({"k_descale": floats()}, ValueError, "k_descale applies to FP8 caches only"),
    ({"kernel": "hopper"}, ValueError, "kernel='hopper'"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"), BAD_WRITES, ids=[c[2] for c in BAD_WRITES]
)
def test_write_cache_names_the_bad_argument_and_writes_nothing(changes, error, message):
    caches = torch.zeros(2, 3, 16, 2, 8, dtype=torch.bfloat16)
    good = {"key": ones(2, 2, 8), "value": ones(2, 2, 8), "slots": torch.tensor([0, 47])}
    with pytest.raises(error, match=message):
        write_cache(**good | {"key_cache": caches[0], "value_cache": caches[1]} | changes)
    assert not caches.any()


@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
@pytest.mark.parametrize("value", BAD_SCALES)
def test_write_cache_refuses_a_descale_that_is_not_positive_and_finite(name, value):
    caches, slots = torch.zeros(2, 1, 16, 2, 8).to(FP8), torch.arange(2)
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        write_cache(*ones(2, 2, 2, 8), *caches, slots, **{name: torch.tensor([1, value])})
    assert not caches.float().any()


def test_a_nested_tensor_is_refused_with_the_way_out():
    q = torch.nested.nested_tensor([ones(3, 2, 8), ones(5, 2, 8)], layout=torch.jagged)
    with pytest.raises(TypeError, match=r"q is a nested tensor.*cu_seqlens"):
        attention(q, q, q)
