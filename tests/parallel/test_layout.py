"""The zigzag cut and the ring's steps, which need no processes."""

import random
from itertools import accumulate

import pytest
import torch

from attn_backend.parallel.ring_steps import ring_steps
from attn_backend.parallel.zigzag import zigzag

CPU, CAUSAL = torch.device("cpu"), (-1, 0)


def band(queries, keys, window):
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    left, right = window
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def pairs_computed(cut, window, rank):
    """[tokens, tokens]: how often `rank` scores each query against each key."""
    total = sum(cut.lengths)
    counts = torch.zeros(total, total, dtype=torch.int64)
    for distance, step in enumerate(ring_steps(cut, window, rank, CPU)):
        sender = ring_steps(cut, window, step.source, CPU)[distance]
        assert (sender.to, len(sender.sent)) == (rank, step.received)
        visiting = cut.tokens[step.source][sender.sent]
        for rows, columns, packing in step.blocks:
            queries = cut.tokens[rank][rows].split(packing.cu_seqlens_q.diff().tolist())
            keys = visiting[columns].split(packing.cu_seqlens_k.diff().tolist())
            for q, k in zip(queries, keys, strict=True):
                mask = band(len(q), len(k), packing.window)
                assert mask.any(1).all() and max(mask.shape) <= packing.longest
                counts[q[:, None], k] += mask
    return counts


@pytest.mark.parametrize("seed", range(40))
def test_the_ranks_together_score_each_visible_pair_once(seed):
    draw = random.Random(seed)
    lengths = tuple(draw.randrange(draw.choice([4, 70])) for _ in range(draw.randint(1, 4)))
    cut = zigzag(lengths, draw.randint(1, 7), False)
    window = (draw.choice([-1, 0, 1, draw.randrange(60)]), draw.choice([0, 0, -1]))
    wanted = torch.block_diag(*(band(n, n, window).long() for n in lengths))
    assert torch.equal(sum(pairs_computed(cut, window, rank) for rank in range(cut.ranks)), wanted)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_causal_work_is_balanced(ranks):
    cut = zigzag((301, 170, 7), ranks, False)
    work = [int(pairs_computed(cut, CAUSAL, rank).sum()) for rank in range(ranks)]
    assert max(work) < 1.06 * min(work)


def test_short_documents_spread_over_all_ranks():
    lengths = [1, 2, 1, 3] * 25
    for count in accumulate([1, 2, 30, 67]):
        sizes = zigzag(tuple(lengths[:count]), 4, False).sizes
        assert max(sizes) - min(sizes) <= 2


def test_a_window_moves_only_its_own_width_between_neighbours():
    steps = ring_steps(zigzag((1600,), 8, False), (10, 0), 3, CPU)
    assert [step.received for step in steps] == [200, 10, 0, 0, 0, 0, 0, 10]
    assert [bool(step.blocks) for step in steps] == [True, True, *[False] * 5, True]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_no_step_holds_more_than_one_shard_of_keys(ranks):
    cut = zigzag((1600,), ranks, False)
    steps = [step for rank in range(ranks) for step in ring_steps(cut, CAUSAL, rank, CPU)]
    assert max(step.received for step in steps) == 1600 // ranks
    remote = sum(step.received for step in steps) - 1600
    assert remote == 0.75 * (ranks - 1) * 1600
