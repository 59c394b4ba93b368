"""The drop-in functions, called as flash-attn's users call them."""

import pytest
import torch

from attn_backend import reference
from attn_backend.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from tests.devices import on_both_devices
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


_ONE = edges([7])
STACKED_FORMS = {
    "qkv": lambda x, *rest: flash_attn_qkvpacked_func(x[None], *rest),
    "kv": lambda x, *rest: flash_attn_kvpacked_func(x[None, :, 0], x[None, :, 1:], *rest),
    "varlen-qkv": lambda x, *rest: flash_attn_varlen_qkvpacked_func(x, _ONE, 7, *rest),
    "varlen-kv": lambda x, *rest: flash_attn_varlen_kvpacked_func(
        x[:, 0], x[:, 1:], _ONE, _ONE, 7, 7, *rest
    ),
}


@pytest.mark.parametrize("form", STACKED_FORMS)
def test_the_stacked_forms_take_their_arguments_in_order(form):
    qkv, options = torch.randn(7, 3, 4, 8, requires_grad=True), OPTIONS | {"window_size": (3, 4)}
    out, lse, _ = STACKED_FORMS[form](qkv, 0.0, *options.values(), SLOPES, True, True)
    exact = differentiable_reference(*qkv[None].unbind(2), **options, alibi_slopes=SLOPES)
    assert_results((out.view_as(exact[0]), lse.view_as(exact[1])), exact)
    assert_near(*(torch.autograd.grad(x.sum(), qkv)[0] for x in (out, exact[0])), 1e-5, "d_qkv")
    with pytest.raises(ValueError, match=r"kv has shape .* heads, dim\]"):
        STACKED_FORMS[form](qkv[:, :2])


@pytest.mark.parametrize("window", [torch.tensor([3, 1]), (torch.tensor(3), 1)], ids=str)
def test_tensors_stand_for_numbers(window):
    q, k, v = torch.randn(3, 1, 7, 2, 8)
    numbers = {"softmax_scale": torch.tensor(0.5), "softcap": torch.tensor(2.0)}
    exact, _ = reference.attention(q, k, v, window_size=(3, 1), softmax_scale=0.5, softcap=2.0)
    for attend in (flash_attn_func, flash_attn_with_kvcache):
        assert_near(attend(q, k, v, window_size=window, **numbers), exact, 1e-5, "out")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_paged_call_refuses_a_gradient_only_in_the_backward_pass(compiled):
    q, (k, v) = torch.randn(7, 4, 8, requires_grad=True), torch.randn(2, 1, 16, 2, 8)
    attend = flash_attn_varlen_func
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out = attend(q, k, v, _ONE, edges([16]), 7, torch.tensor(16), block_table=ints([[0]]))
    assert_near(out, reference.attention(q[None], k, v)[0][0], 1e-5, "out")
    with pytest.raises(ValueError, match="no backward pass with a paged cache"):
        out.sum().backward()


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
        ({"rotary_cos": torch.ones(4, 4), "rotary_sin": torch.ones(4, 4)}, "4 rows.*need 5"),
        ({"softmax_scale": -1.0}, "softmax_scale must be positive"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"window_size": (-2, 0)}, "window_size is -2"),
        ({"num_splits": -1}, "num_splits is -1"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"cache_leftpad": ints([0, 0])}, "leftpad_k has shape"),
        ({"cache_leftpad": ints([9])}, r"leftpad_k\[0\] is 9"),
        ({"cache_batch_idx": ints([1])}, "names a page outside"),
        ({"block_table": ints([[7, 0]]), "cache_seqlens": 17}, "names a page outside"),
        ({"q": torch.ones(1, 2, 3, 8)}, "q has 3 heads"),
        ({"q": torch.ones(1, 2, 2, 16)}, "k has shape"),
        ({"v": torch.ones(1, 2, 2, 4)}, "v has shape"),
    ],
)
def test_a_bad_append_leaves_the_cache_as_it_was(changes, message):
    new, caches = torch.ones(1, 2, 2, 8), torch.zeros(2, 1, 16, 2, 8)
    good = {"q": new, "k": new, "v": new, "cache_seqlens": 3}
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **good | changes)
    assert not caches.any()


@on_both_devices
def test_a_rotary_table_must_cover_only_the_positions_in_use(device):
    q, k, v = torch.randn(3, 1, 1, 2, 64).to(device, torch.bfloat16)
    caches, table = q.new_zeros(2, 1, 16, 2, 64), torch.ones(4, 8, device=device)
    with pytest.raises(ValueError, match="rotary_cos has 4 rows"):
        flash_attn_with_kvcache(q, *caches, k, v, table, table, ints([4], device))
    assert not caches.any()
    flash_attn_with_kvcache(q, *caches, k, v, table, 0 * table, ints([3], device))
    assert torch.equal(caches[:, :, 3:4], torch.stack([k, v]))
