"""The indexer picks each query's best keys."""

import pytest
import torch

from attn_backend.kernels.cuda import indexer as cuda
from attn_backend.kernels.indexer import Tokens, split_pages
from attn_backend.kernels.selection import indexer_for
from attn_backend.spec import FP8
from tests.targets import TORCH, TUNED, emulated, on

pytestmark = on(
    [
        TORCH,
        emulated("hopper", "sm_90"),
        emulated("ampere", "sm_80", on_request=True),
        *(target for target in TUNED if target.family in ("hopper", "ampere")),
    ]
)
PAGE = 64


def picked(target, lengths, top_k, heads, draw):
    """The picks, their slots, every key's exact score and the block table, all on the CPU."""
    torch.manual_seed(0)
    columns = max(lengths) // PAGE + 1
    table = 1 + torch.randperm(len(lengths) * columns, dtype=torch.int32).view(-1, columns)
    keys = torch.full((1 + table.numel(), PAGE, 132), 0xFF, dtype=torch.uint8)  # NaN
    codes, scales = split_pages(keys)
    q, weights = draw(len(lengths), heads, 128).to(FP8), draw(len(lengths), heads)
    requests = torch.randperm(len(lengths), dtype=torch.int32)
    scores = []
    for token, length in enumerate(lengths):
        at = (
            table[requests[token], torch.arange(length) // PAGE].long(),
            torch.arange(length) % PAGE,
        )
        new, scales[at] = draw(length, 128).to(FP8), 2.0 ** torch.randint(-1, 1, (length,))
        codes.view(torch.uint8)[at] = new.view(torch.uint8)
        products = (new.double() @ q[token].double().T).relu()
        scores.append(products @ weights[token].double() * scales[at])

    device = target.device
    tokens = Tokens(requests.to(device), target.ints(lengths), table.to(device), PAGE, max(lengths))
    positions, slots = torch.full((2, len(lengths), top_k), 7, dtype=torch.int32, device=device)
    indexer = indexer_for(target.family, device, heads)
    indexer.pick(q.to(device), weights.to(device), keys.to(device), tokens, positions)
    indexer.locate(positions, tokens, slots)
    return positions.cpu(), slots.cpu(), scores, table[requests]


@pytest.mark.parametrize(
    ("lengths", "top_k"),
    [([3000, 0, 100, 101, 17, 18_001], 100), ([33_003, 4097], 2048), ([5002], 2049)],
)
def test_the_best_keys_are_listed_in_order_and_found_in_their_pages(
    target, lengths, top_k, monkeypatch
):
    monkeypatch.setattr(cuda, "MOST_SCORES", 4 * 18_004)
    positions, slots, scores, table = picked(target, lengths, top_k, 64, torch.randn)
    for listed, found, exact, pages in zip(positions, slots, scores, table, strict=True):
        count = min(len(exact), top_k)
        assert (listed[count:] == -1).all() and (found[count:] == -1).all()
        listed = listed[:count].long()
        assert (listed.diff() > 0).all()
        torch.testing.assert_close(
            exact[listed].sort().values,
            exact.sort().values[len(exact) - count :],
            rtol=1e-5,
            atol=0,
        )
        assert torch.equal(found[:count], (pages[listed // PAGE] * PAGE + listed % PAGE).int())


@pytest.mark.parametrize(("density", "heads"), [(0.02, 64), (0.02, 24), (0, 64)])
def test_an_earlier_key_wins_a_tie(target, density, heads):
    def draw(*shape):
        kept = torch.rand(shape) < (density if shape[-1] == 128 else 1)
        return torch.randint(-1, 2, shape) * kept.float()

    positions, _, scores, _ = picked(target, [2500, 700, 5001], 600, heads, draw)
    for listed, exact in zip(positions, scores, strict=True):
        expected = exact.argsort(descending=True, stable=True)[:600].sort().values
        assert torch.equal(listed.long(), expected)
