"""The parts of `serving/` that need no engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from attn_backend.serving.context_parallel import Shard
from attn_backend.serving.families import multiplies_in_fp8
from attn_backend.serving.mla.chunks import cut_context
from attn_backend.serving.request_scales import RequestScales
from attn_backend.serving.scale_factor import salted
from attn_backend.serving.transfer import int32_on
from attn_backend.spec import FP8, Card, Problem
from tests.cards import CARDS

ALL_FP8 = Problem(
    q_heads=16,
    kv_heads=1,
    head_size=128,
    value_size=128,
    q_dtype=FP8,
    kv_dtype=FP8,
    out_dtype=torch.bfloat16,
    page_size=16,
    window=(-1, 0),
)


def test_only_cards_with_fp8_matrix_cores_gain_from_an_fp8_query():
    cards = CARDS | {"cpu": Card(vendor="cpu")}
    gaining = [name for name, card in cards.items() if multiplies_in_fp8(card, ALL_FP8)]
    assert gaining == ["sm_89", "sm_90", "sm_100", "sm_120", "gfx950"]  # gfx942 has another FP8.


@pytest.mark.parametrize(
    ("fields", "gains"),
    [
        pytest.param({"head_size": 256, "value_size": 256}, True, id="heads-of-256"),
        pytest.param({"head_size": 192, "page_size": None}, True, id="mla-expanded"),
        pytest.param({"head_size": 576, "value_size": 512, "latent": True}, True, id="mla-latent"),
        pytest.param({"head_size": 512, "value_size": 512}, False, id="heads-of-512"),
        pytest.param({"alibi": True}, False, id="passed-to-another-family"),
    ],
)
def test_on_an_h100_that_depends_on_the_kernel(fields, gains):
    assert multiplies_in_fp8(CARDS["sm_90"], replace(ALL_FP8, **fields)) == gains


def test_a_forced_family_answers_for_itself(monkeypatch):
    monkeypatch.setenv("ATTN_BACKEND_KERNEL", "ampere")
    assert not multiplies_in_fp8(CARDS["sm_90"], ALL_FP8)


def test_request_scales_follow_each_step_whatever_the_default_device():
    cpu = torch.device("cpu")
    with torch.device("meta"):
        scales = RequestScales(3, cpu)
        scales.update(np.array([2, 0.5], np.float32))
        assert scales.tensor.tolist() == [2, 0.5, 1]
        scales.update(None)
        assert scales.tensor.tolist() == [1, 1, 1]
        assert [part.tolist() for part in int32_on(cpu, (1, 2), np.arange(1))] == [[1, 2], [0]]


def test_salts_differ_unless_both_the_factor_and_the_callers_salt_are_equal():
    factors = (1.0, 1.5, 1.55)
    salts = {None, "5", ":"}
    for _ in range(2):  # A caller may send any salt, even one that we would make.
        salts |= {salted(salt, factor) for salt in salts for factor in factors}
    keys = [salted(salt, factor) for salt in salts for factor in factors]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("most_pages", [1, 3, 100])
def test_chunks_show_each_cached_token_once_to_its_own_queries(most_pages):
    first_rows, contexts, page = np.array([0, 0, 5, 9, 20, 21]), np.array([0, 33, 0, 64, 1]), 16
    seen = [[] for _ in contexts]
    for chunk in cut_context(first_rows, contexts, page, most_pages):
        assert len(chunk.owners) <= most_pages
        assert chunk.filled.sum() == chunk.seqused_k.sum()
        places = zip(chunk.owners, chunk.columns, strict=True)
        keys = [(owner, column * page + i) for owner, column in places for i in range(page)]
        for request in np.flatnonzero(chunk.seqused_k):
            rows = chunk.rows.start + chunk.cu_seqlens_q[request : request + 2]
            assert rows.tolist() == first_rows[request : request + 2].tolist()
            seen[request] += keys[chunk.cu_seqlens_k[request] :][: chunk.seqused_k[request]]
    assert seen == [[(request, i) for i in range(n)] for request, n in enumerate(contexts)]


@pytest.mark.parametrize(("ranks", "interleave"), [(1, 1), (2, 1), (3, 4), (4, 16)])
def test_a_shard_counts_the_tokens_that_it_holds(ranks, interleave):
    positions = torch.arange(150)
    for rank in range(ranks):
        held = (positions // interleave % ranks == rank).cumsum(0)
        assert Shard(ranks, rank, interleave).local_lengths(positions + 1).equal(held)
