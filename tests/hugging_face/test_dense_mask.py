import random

import pytest
import torch

from attn_backend.integrations.dense_mask import restate


def random_mask(seed):
    """Causal, windowed, chunked or bidirectional, with any padding and free room in the cache."""
    rng = random.Random(seed)
    queries, past, room = rng.choice((1, 2, 19)), rng.choice((0, 0, 23)), rng.choice((0, 5))
    query, key = past + torch.arange(queries)[:, None], torch.arange(past + queries + room)
    size = rng.randint(1, 9)
    pattern = rng.choice(
        [
            key <= query,
            (key <= query) & (key > query - size),
            (key <= query) & (key // size == query // size),
            key // size <= query // size,
            (key - query).abs() < size,
            (key >= 0).expand(queries, -1),
        ]
    )
    live = torch.ones(3, len(key), dtype=torch.bool)
    for row in live:
        for _ in range(rng.choice((0, 1, 1, 2))):
            start = rng.choice((0, rng.randrange(len(key))))
            row[start : start + rng.randint(1, 12)] = False
    return pattern & live[:, None]


def test_every_query_weighs_exactly_its_keys():
    """With flat logits and one-hot values, the output is the mask's row over its sum."""
    for seed in range(150):
        mask = random_mask(seed)
        batch, queries, keys = mask.shape
        v = torch.eye(keys)[None, :, None].expand(batch, -1, -1, -1)
        out = restate(mask).attend(torch.zeros(batch, queries, 1, keys), v, v)
        expected = mask / mask.sum(2, keepdim=True).clamp(min=1)
        torch.testing.assert_close(out[:, :, 0], expected, msg=f"seed {seed}")


@pytest.mark.parametrize("window", [4, 100])
def test_left_padding_and_free_room_need_no_copy(window):
    query, key = torch.arange(12)[:, None], torch.arange(20)
    mask = (key <= query) & (key > query - window) & (key >= torch.tensor([0, 5]).view(2, 1, 1))
    assert restate(mask).key_order is None


def test_a_right_padded_prompt_stays_one_request():
    query, key = torch.arange(12)[:, None], torch.arange(12)
    restated = restate(((key <= query) & (key < 10))[None])
    assert restated.keywords["cu_seqlens_q"].tolist() == [0, 10, 11, 12]


def test_a_query_that_skips_keys_is_refused():
    with pytest.raises(ValueError, match="one unbroken span"):
        restate(torch.tensor([[[True, True, True], [True, False, True]]]))
