"""In batch-invariant mode a row's bits depend on its own data alone."""

import random

import pytest
import torch

from attn_backend import attention
from attn_backend.spec import FP8
from attn_backend.verify.case import Case
from tests.targets import assert_same_bits, on_every_family

pytestmark = [
    on_every_family,
    pytest.mark.parametrize(
        "settings",
        [{}, {"window": (127, 0)}, {"q_dtype": FP8, "head_size": 128, "logits": "sharp"}],
        ids=["bf16", "window", "fp8"],
    ),
]


def attend_part(target, inputs, request, rows, keys):
    """`rows` of q as a batch of their own, over the request's first `keys` keys."""
    q = inputs.tensors["q"][rows]
    part = {
        "q": q,
        "cu_seqlens_q": target.ints([0, len(q)]),
        "block_table": inputs.tensors["block_table"][request : request + 1],
        "seqused_k": target.ints([keys]),
    }
    tensors = inputs.tensors | part
    return attention(**tensors, batch_invariant=True, kernel=target.family, return_lse=True)


@pytest.mark.parametrize("queries", [1, 37])
def test_neighbours_change_no_bit(target, settings, queries):
    rng = random.Random(1)
    lengths = [(rng.choice((1, 1, 1, 20)), rng.randint(20, 200)) for _ in range(63)]
    lengths.insert(40, (queries, 3000))
    case = Case(lengths=tuple(lengths), sinks=torch.float32, batch_invariant=True, **settings)
    inputs = target.build(case)
    out, lse = inputs.attend(target.family)

    rows = slice(sum(inputs.rows[:40]), sum(inputs.rows[:41]))
    alone, alone_lse = attend_part(target, inputs, 40, rows, 3000)
    assert_same_bits(alone, out[rows], "the output alone, against that among 63 others")
    assert_same_bits(alone_lse, lse[:, rows], "the LSE alone, against that among 63 others")


def test_chunking_a_prompt_changes_no_bit(target, settings):
    inputs = target.build(Case(lengths=((450, 450),), batch_invariant=True, **settings))
    out, lse = inputs.attend(target.family)
    for start, stop in ((0, 70), (70, 71), (71, 333), (333, 449), (449, 450)):
        part, part_lse = attend_part(target, inputs, 0, slice(start, stop), stop)
        assert_same_bits(
            part, out[start:stop], f"the output of rows {start} to {stop} on their own"
        )
        assert_same_bits(part_lse, lse[:, start:stop], f"the LSE of rows {start} to {stop}")
