"""The drop-in functions, called as flash-attn's users call them."""

import pytest
import torch

from attn_backend import reference
from attn_backend.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.training.oracle import assert_near, differentiable_reference, edges, ints

SLOPES = torch.tensor([0.1, 0.2, 0.05, 0.3])
OPTIONS = {"softmax_scale": 0.6, "causal": True, "window_size": (9, 4), "softcap": 3.0}


def assert_results(results, exact):
    for name, actual, wanted in zip(("out", "lse"), results, exact, strict=False):
        assert_near(actual, wanted, 1e-5, name)


def test_the_padded_function_takes_its_defaults_and_its_arguments_in_order():
    q, (k, v) = torch.randn(2, 7, 4, 8, requires_grad=True), torch.randn(2, 2, 20, 2, 8)
    assert_near(flash_attn_func(q, k, v), reference.attention(q, k, v)[0], 1e-5, "out")

    out, lse, mask = flash_attn_func(q, k, v, 0.0, *OPTIONS.values(), SLOPES, True, True)
    exact = differentiable_reference(q, k, v, **OPTIONS, alibi_slopes=SLOPES)
    assert_results((out, lse), exact)
    assert mask.numel() == 0
    assert_near(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, exact[0])), 1e-5, "d_q")


@pytest.mark.parametrize("paged", [False, True])
def test_the_packed_function_takes_its_arguments_in_order(paged):
    q, (k, v) = torch.randn(9, 4, 8), torch.randn(2, 24, 2, 8)
    lengths = {"cu_seqlens_q": edges([2, 7]), "cu_seqlens_k": edges([8, 13])}
    exact = reference.attention(q, k, v, **lengths, **OPTIONS, alibi_slopes=SLOPES)
    table = ints([[2, 0], [1, 0]]) if paged else None
    if paged:
        k, v = (x.unflatten(0, (3, 8)).flip(0) for x in (k, v))
    results = flash_attn_varlen_func(
        q, k, v, *lengths.values(), 7, torch.tensor(13), 0.0, *OPTIONS.values(), SLOPES,
        False, True, table,
    )  # fmt: skip
    assert_results(results, exact)


def _turned(x, positions, angles, interleaved):
    """The rotary embedding as a product of complex numbers."""
    width = 2 * angles.shape[1]
    pairs = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    numbers = torch.view_as_complex((pairs if interleaved else pairs.mT).contiguous())
    pairs = torch.view_as_real(numbers * torch.exp(1j * angles[positions][:, :, None]))
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., width:]], -1)


@pytest.mark.parametrize("layout", ["rows", "indexed", "paged"])
@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
def test_new_tokens_join_the_cache_and_are_attended_to(layout, rotary):
    q, (k, v) = torch.randn(2, 3, 4, 8), torch.randn(2, 2, 3, 2, 8)
    rows, lengths, pads = torch.randn(2, 2, 16, 2, 8), ints([6, 13]), ints([2, 0])
    store = {
        "rows": lambda x: x.clone(),
        "indexed": lambda x: x.flip(1),
        "paged": lambda x: x.reshape(2, 8, 4, 2, 8).flip(1),
    }[layout]
    index = ints([1, 0]) if layout == "indexed" else None
    table = ints([[7, 6, 5, 4], [3, 2, 1, 0]]) if layout == "paged" else None
    angles, interleaved = torch.randn(16, 3), rotary == "interleaved"
    tables = (angles.cos(), angles.sin()) if rotary else (None, None)
    caches = store(rows)
    results = flash_attn_with_kvcache(
        q, *caches, k, v, *tables, lengths, index, pads, table, *OPTIONS.values(), interleaved,
        SLOPES, 0, True,
    )  # fmt: skip

    positions = lengths[:, None] + torch.arange(3)
    if rotary:
        q, k = (_turned(x, positions, angles, interleaved) for x in (q, k))
    rows[:, torch.arange(2)[:, None], positions] = torch.stack([k, v])
    assert_near(caches, store(rows), 1e-6, "the cache")
    bounds = {"seqused_k": lengths + 3, "leftpad_k": pads}
    assert_results(results, reference.attention(q, *rows, **bounds, **OPTIONS, alibi_slopes=SLOPES))


def test_without_a_mask_all_queries_turn_as_the_first_new_token_does():
    q, (k, v) = torch.randn(1, 3, 4, 8), torch.randn(2, 1, 3, 2, 8)
    caches, angles = torch.randn(2, 1, 9, 2, 8), torch.randn(9, 4)
    out = flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), 6)
    exact, _ = reference.attention(_turned(q, torch.full((1, 3), 6), angles, True), *caches)
    assert_near(out, exact, 1e-5, "out")


@pytest.mark.parametrize(("cache_seqlens", "keys"), [(None, 16), (5, 5)])
def test_a_cache_is_read_without_new_tokens(cache_seqlens, keys):
    q, caches = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 16, 2, 8)
    out = flash_attn_with_kvcache(q, *caches, cache_seqlens=cache_seqlens)
    assert_near(out, reference.attention(q, *caches[:, :, :keys])[0], 1e-5, "out")


def test_dropout_is_refused():
    q, cu_seqlens = torch.ones(4, 2, 8), edges([4])
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_func(q[None], q[None], q[None], 0.1)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_varlen_func(q, q, q, cu_seqlens, cu_seqlens, 4, 4, 0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 15}, "must leave room"),
        ({"cache_seqlens": None}, "must leave room"),
        ({"cache_seqlens": ints([-1])}, "must leave room"),
        ({"v": None}, "give both or neither"),
        ({"rotary_cos": torch.ones(16, 4)}, "give both or neither"),
        ({"rotary_cos": torch.ones(16, 5), "rotary_sin": torch.ones(16, 5)}, "turns 10 columns"),
        ({"block_table": ints([[0]]), "cache_batch_idx": ints([0])}, "no meaning"),
    ],
)
def test_a_bad_append_leaves_the_cache_as_it_was(changes, message):
    new, caches = torch.ones(1, 2, 2, 8), torch.zeros(2, 1, 16, 2, 8)
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(new, *caches, **{"k": new, "v": new, "cache_seqlens": 3, **changes})
    assert not caches.any()
