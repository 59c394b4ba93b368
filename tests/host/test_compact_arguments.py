"""What a call with a compact cache refuses."""

import pytest
import torch

from attn_backend import (
    Batch,
    Limits,
    Plan,
    Problem,
    Scoring,
    attention,
    new_cache,
    write_cache,
)

SHAPE = {"pages": 2, "page_size": 16, "kv_heads": 2, "head_size": 64}
LENGTHS = {
    name: torch.tensor(values, dtype=torch.int32)
    for name, values in (("cu_seqlens_q", [0, 1]), ("seqused_k", [5]), ("block_table", [[1]]))
}
Q = torch.ones(1, 2, 64)


def test_the_bytes_of_a_token_at_head_128():
    names = ("int_k8v4", "int8_per_token_head", "fp8_per_token_head", "int4_per_token_head")
    caches = [new_cache(name, **SHAPE | {"head_size": 128}) for name in names]
    assert [k.stride(1) for k, _ in caches] == [200, 264, 264, 136]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_format": None}, TypeError, "pass its kv_format"),
        ({"kv_format": "int5"}, ValueError, "choose from int_k8v4"),
        ({"kv_format": "int4_per_token_head"}, ValueError, "k has shape"),
        ({"q": Q.to(torch.float8_e4m3fn)}, TypeError, "use float16"),
        ({"q": Q[None], **dict.fromkeys(LENGTHS)}, ValueError, "paged cache"),
        ({"q": Q.clone().requires_grad_()}, ValueError, "no backward pass"),
        ({"k": torch.ones(2, 16, 2, 64), "v": torch.ones(2, 16, 2, 64)}, TypeError, "needs uint8"),
        ({"v": torch.ones(2, 16, 2, 37, dtype=torch.uint8)[..., 1:]}, ValueError, "4-byte"),
    ],
)
def test_attention_names_the_mistake(changes, error, message):
    k, v = new_cache("int_k8v4", **SHAPE)
    with pytest.raises(error, match=message):
        attention(**{"q": Q, "k": k, "v": v, **LENGTHS, "kv_format": "int_k8v4"} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_format": None}, TypeError, "pass its kv_format"),
        ({"kv_format": "int8_per_token_head"}, ValueError, "value has shape"),
        ({"k_descale": torch.ones(())}, ValueError, "own scale"),
    ],
)
def test_a_write_names_the_mistake_and_stores_nothing(changes, error, message):
    k, v = new_cache("int_k8v4", **SHAPE)
    with pytest.raises(error, match=message):
        write_cache(Q, Q, k, v, torch.tensor([0]), **{"kv_format": "int_k8v4"} | changes)
    assert not k.any() and not v.any()


def test_a_head_must_be_a_multiple_of_eight():
    with pytest.raises(ValueError, match="multiples of 8"):
        new_cache("int_k8v4", **SHAPE | {"head_size": 60})


def test_a_plan_notices_the_values_of_another_cache():
    sizes = {"q_heads": 2, "kv_heads": 2, "head_size": 64, "value_size": 64}
    dtypes = {"q_dtype": Q.dtype, "kv_dtype": torch.uint8, "out_dtype": Q.dtype}
    problem = Problem(**sizes, **dtypes, page_size=16, kv_format="int_k8v4")
    plan = Plan(problem, Limits(requests=1, tokens=1), "cpu")
    plan.update(Batch(requests=1, **LENGTHS))
    (k, v), (_, other) = (new_cache("int_k8v4", **SHAPE) for _ in range(2))
    plan.run(Q, k, v, Scoring(softmax_scale=1.0), out=torch.empty_like(Q))
    with pytest.raises(ValueError, match="new_cache"):
        plan.run(Q, k, other, Scoring(softmax_scale=1.0), out=torch.empty_like(Q))
