"""Any boolean mask, against plain attention in float64."""

import random

import pytest
import torch

from attn_backend.integrations import dense_mask
from attn_backend.integrations.dense_mask import Dense
from tests.hugging_face.plain import DEVICES, assert_attends_under


def random_mask(seed):
    """Causal, windowed, chunked, bidirectional or random, with any padding and free room."""
    rng = random.Random(seed)
    queries, past, room = rng.choice((1, 2, 19)), rng.choice((0, 0, 23)), rng.choice((0, 5))
    query, key = past + torch.arange(queries)[:, None], torch.arange(past + queries + room)
    size = rng.randint(1, 9)
    noise = torch.rand(queries, len(key), generator=torch.Generator().manual_seed(seed))
    pattern = rng.choice(
        [
            key <= query,
            key >= query,
            (key <= query) & (key > query - size),
            (key <= query) & ((key > query - size) | (key < 2)),
            (key <= query) & (key // size == query // size),
            key // size <= query // size,
            (key - query).abs() < size,
            (key >= 0).expand(queries, -1),
            noise < size / 10,
        ]
    )
    live = torch.ones(3, len(key), dtype=torch.bool)
    for row in live:
        for _ in range(rng.choice((0, 1, 1, 2))):
            start = rng.choice((0, rng.randrange(len(key))))
            row[start : start + rng.randint(1, 12)] = False
    return pattern & live[:, None]


@pytest.mark.parametrize("device", DEVICES)
def test_outputs_and_gradients_are_plain_attentions(device):
    # On a GPU, fewer seeds keep the compiles few.
    for seed in range(120 if device == "cpu" else 12):
        mask = random_mask(seed).to(device)
        assert_attends_under(Dense.of(mask), mask, f"seed {seed}")


def test_a_mask_that_is_read_and_copied_in_pieces_gives_the_same(monkeypatch):
    monkeypatch.setattr(dense_mask, "_CHUNK_ELEMENTS", 300)
    monkeypatch.setattr(dense_mask, "_MIN_CALL_KEYS", 1)
    for seed in range(30):
        mask = random_mask(seed)
        assert_attends_under(Dense(mask), mask, f"seed {seed}")


def test_a_mask_that_hides_everything_gives_zeros():
    mask = torch.zeros(2, 3, 3, dtype=torch.bool)
    assert_attends_under(Dense.of(mask), mask, "no keys")


QUERY, KEY = torch.arange(64)[:, None], torch.arange(64)


@pytest.mark.parametrize(
    ("mask", "runs"),
    [
        pytest.param((KEY <= QUERY) & (KEY < 40), 2, id="right padding"),
        pytest.param((KEY <= QUERY) & (KEY // 8 != 2), 3, id="a gap"),
        pytest.param((KEY <= QUERY) | (KEY < 20), 2, id="a prefix"),
        pytest.param((KEY <= QUERY) & (KEY // 16 == QUERY // 16), 4, id="chunks"),
        pytest.param((KEY - QUERY).abs() < 9, 3, id="a window on both sides"),
    ],
)
def test_an_orderly_mask_makes_few_requests(mask, runs):
    assert sum(call.cu_seqlens.shape[1] - 1 for call in dense_mask._plan(mask[None])) == runs
