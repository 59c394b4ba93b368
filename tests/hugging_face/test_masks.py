"""The layouts that `make_mask` chooses, against the mask that transformers makes for SDPA."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.hugging_face.plain import DEVICES, assert_attends_under

masking = pytest.importorskip("transformers.masking_utils")

from attn_backend.integrations.dense_mask import Dense  # noqa: E402
from attn_backend.integrations.transformers import layouts  # noqa: E402
from attn_backend.integrations.transformers.forward import attention_forward  # noqa: E402
from attn_backend.integrations.transformers.masks import LazyMask, make_mask  # noqa: E402

FUNCTIONS = {
    "causal": masking.causal_mask_function,
    "window": masking.sliding_window_causal_mask_function(5),
    "full": masking.bidirectional_mask_function,
    "around": masking.sliding_window_bidirectional_mask_function(3),
}


def random_arguments(seed, device):
    """Any pattern and padding, with or without a cache, which may be static or have slid."""
    rng = random.Random(seed)
    queries, past, room = rng.choice((1, 12, 12)), rng.choice((0, 0, 9)), rng.choice((0, 0, 4))
    dropped, tokens = rng.choice((0, past // 2)), past + queries
    function = rng.choice(list(FUNCTIONS.values()))
    if rng.random() < 0.2:
        ids = [[rng.random() < 0.3 for _ in range(tokens + room)] for _ in range(3)]
        same = masking.packed_sequence_mask_function(torch.tensor(ids, device=device).cumsum(1))
        function = masking.and_masks(function, same)
    live = torch.ones(3, tokens, dtype=torch.bool, device=device)
    sides = rng.choice(("", "left", "right", "left right", "gap"))
    for row in live:
        row[: rng.randint(0, tokens) * ("left" in sides)] = False
        row[tokens - rng.randint(0, tokens // 2) * ("right" in sides) :] = False
        row[rng.randrange(tokens)] &= sides != "gap"
    return {
        "batch_size": 3,
        "q_length": queries,
        "kv_length": tokens + room - dropped,
        "q_offset": torch.tensor(past, device=device) if rng.random() < 0.3 else past,
        "kv_offset": dropped,
        "mask_function": function,
        "attention_mask": live if sides or rng.random() < 0.5 else None,
        "device": device,
    }


@pytest.mark.parametrize("device", DEVICES)
def test_each_layout_gives_the_dense_masks_outputs_and_gradients(device):
    seen = set()
    for seed in range(300):
        arguments = random_arguments(seed, device)
        layout = make_mask(**arguments).restated
        if device == "cpu" or type(layout) not in seen:  # On a GPU, each one costs compiles.
            visible = masking.sdpa_mask(**arguments, allow_is_causal_skip=False)
            assert_attends_under(layout, visible[:, 0], f"seed {seed}")
        seen.add(type(layout))
    assert seen == {layouts.Padded, layouts.Reversed, layouts.Compacted, layouts.Packed, Dense}


def mask_of(function, padding=None, **arguments):
    live = None if padding is None else torch.tensor([[1] * 8, padding], dtype=torch.bool)
    sizes = {"batch_size": 2, "q_length": 8, "kv_length": 8}
    return sizes | {"mask_function": FUNCTIONS[function], "attention_mask": live} | arguments


LEFT, RIGHT, BOTH = [0] * 3 + [1] * 5, [1] * 5 + [0] * 3, [0, 0, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        *((mask_of(name), layouts.Padded) for name in FUNCTIONS),
        *((mask_of(name, LEFT), layouts.Padded) for name in FUNCTIONS),
        (mask_of("causal", LEFT, kv_length=20), layouts.Padded),
        (mask_of("window", LEFT, kv_length=20, q_length=1, q_offset=7), layouts.Padded),
        (mask_of("full", RIGHT), layouts.Padded),
        *((mask_of(name, RIGHT), layouts.Reversed) for name in ("causal", "window", "around")),
        (mask_of("window", BOTH), layouts.Reversed),
    ],
)
def test_windows_and_padding_need_no_dense_mask(arguments, layout):
    assert type(make_mask(**arguments).restated) is layout


def test_other_code_reads_eager_attentions_mask():
    arguments = mask_of("window", LEFT, dtype=torch.float16)
    expected = masking.eager_mask(**arguments)
    for read in (
        lambda m: m + 1,
        lambda m: m[:, 0],
        lambda m: torch.cat([m, m]),
        torch.Tensor.bool,
    ):
        value = read(make_mask(**arguments))
        assert type(value) is torch.Tensor and value.equal(read(expected))


def test_a_change_that_a_model_makes_to_the_mask_counts():
    mask, v = make_mask(**mask_of("causal")), torch.randn(2, 1, 8, 16)
    mask[..., 1:] = -torch.inf
    out, _ = attention_forward(torch.nn.Identity(), v, v, v, mask)
    torch.testing.assert_close(out, v[:, :, :1].expand(2, 8, 1, 16))


@pytest.mark.parametrize("reentrant", [False, True])
def test_passing_the_mask_on_does_not_make_its_values(reentrant):
    first = make_mask(**mask_of("causal", RIGHT))
    mask = first.contiguous().to("cpu").to(torch.float64)
    x = torch.randn(2, 1, 8, 16, requires_grad=True)

    def layer(x, mask):
        return attention_forward(torch.nn.Identity(), x, x, x, mask)[0]

    checkpoint(layer, x, mask, use_reentrant=reentrant).sum().backward()
    assert isinstance(mask, LazyMask) and mask.dtype == torch.float64
    assert first.made is None and mask.made is None
