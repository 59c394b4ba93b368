import pytest
import torch

from attn_backend import write_cache
from attn_backend.spec import FP8
from tests.targets import assert_same_bits, on_every_family

pytestmark = on_every_family

BF16, FP16 = torch.bfloat16, torch.float16
PAGES, HEADS = 9, 3


def make_caches(device, dtype, page_size, head_size, strides):
    """Key and value caches of random content, as views of one allocation."""
    order = {"dense": (0, 1, 2, 3), "side_by_side": (1, 2, 3, 0), "head_major": (1, 3, 2, 0)}
    shape = (2, PAGES, page_size, HEADS)
    storage = torch.randn(*(shape[axis] for axis in order[strides]), head_size, device=device)
    return storage.to(dtype).movedim((0, 1, 2, 3), order[strides]).unbind()


def fp8_values(device):
    """Every finite e4m3 value from 0 up. Its index is its encoding."""
    return torch.arange(127, dtype=torch.uint8).view(FP8).float().to(device)


def nearest_fp8(values):
    """By search, with ties going to the even encoding."""
    grid = fp8_values(values.device)
    middles = (grid[1:] + grid[:-1]) / 2
    below, above = (torch.bucketize(values.abs(), middles, right=side) for side in (False, True))
    return grid[torch.where(below % 2 == 0, below, above)].copysign(values)


def stored(target, tokens, **descales):
    """What an FP8 cache holds after a write of `tokens` [16 n, heads, size] as keys and values."""
    caches = torch.zeros(2, len(tokens) // 16, 16, *tokens.shape[1:], device=target.device).to(FP8)
    slots = torch.arange(len(tokens), device=target.device)
    write_cache(tokens, tokens, *caches, slots, kernel=target.family, **descales)
    return caches.float().flatten(1, 2)


@pytest.mark.parametrize(
    ("page_size", "head_size", "strides"),
    [(16, 64, "side_by_side"), (48, 128, "dense"), (256, 256, "head_major")],
)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "descale_shape"),
    [
        (BF16, BF16, None),
        (FP16, FP16, None),
        (BF16, FP8, None),
        (BF16, FP8, ()),
        (BF16, FP8, (HEADS,)),
        (FP16, FP8, (1,)),
    ],
    ids=str,
)
def test_tokens_reach_their_slots_and_nothing_else_changes(
    target, dtype, cache_dtype, descale_shape, page_size, head_size, strides
):
    torch.manual_seed(0)
    device, dtype, cache_dtype = target.device, target.dtype(dtype), target.dtype(cache_dtype)
    caches = make_caches(device, cache_dtype, page_size, head_size, strides)
    slots = torch.randperm(PAGES * page_size, device=device)[:101]
    slots[::7] = -1
    # Slices of one projection, with more rows than there are slots.
    _, *tokens = torch.randn(110, 3, HEADS, head_size, device=device).to(dtype).unbind(1)
    descales = [None, None]
    if descale_shape is not None:
        descales = [2.0 ** torch.randint(-8, 3, descale_shape, device=device) for _ in range(2)]

    expected = [cache.float().flatten(0, 1) for cache in caches]
    for flat, new, descale in zip(expected, tokens, descales, strict=True):
        new = new[:101].float() / (1 if descale is None else descale.reshape(-1, 1))
        flat[slots[slots >= 0]] = (nearest_fp8(new) if cache_dtype == FP8 else new)[slots >= 0]

    k_descale, v_descale = descales
    write_cache(
        *tokens, *caches, slots, k_descale=k_descale, v_descale=v_descale, kernel=target.family
    )
    for name, cache, flat in zip(("key", "value"), caches, expected, strict=True):
        assert_same_bits(cache.float().flatten(0, 1), flat, f"{name} cache [slot, head, column]")


@pytest.mark.parametrize("slots", [[], [-1, -1, -1]], ids=["no_tokens", "all_padding"])
def test_padding_leaves_the_cache_alone(target, slots):
    caches = make_caches(target.device, target.half, 16, 64, "side_by_side")
    before = torch.stack(caches)
    tokens = torch.ones(len(slots), HEADS, 64, dtype=target.half, device=target.device)
    write_cache(tokens, tokens, *caches, target.ints(slots).long(), kernel=target.family)
    assert_same_bits(torch.stack(caches), before, "the caches")


def test_fp8_ties_go_to_even_and_large_values_saturate(target):
    tokens = torch.zeros(16, 1, 64, dtype=target.half, device=target.device)
    tokens[0, 0, :6] = target.floats([272, 304, 1000, -1000, torch.inf, -torch.inf])
    assert stored(target, tokens)[:, 0, 0, :6].tolist() == [[256, 320, 448, -448, 448, -448]] * 2


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_fp8_rounds_every_16_bit_value_to_the_nearest(target, dtype):
    tokens = torch.arange(-(2**15), 2**15, device=target.device).short().view(target.dtype(dtype))
    tokens = tokens.nan_to_num(0).view(-1, 1, 64)
    for cache in stored(target, tokens):
        assert_same_bits(cache, nearest_fp8(tokens.float()), "[token, head, column]")


def test_fp8_divides_keys_and_values_by_their_own_descales(target):
    grid = fp8_values(target.device)[1:65]
    tokens = (grid * 0.3).to(target.half).repeat(16, 1, 1)
    descales = {"k_descale": target.floats(0.3), "v_descale": target.floats(0.15)}
    keys, values = stored(target, tokens, **descales)
    assert_same_bits(keys, grid.expand_as(keys), "keys")
    assert_same_bits(values, 2 * grid.expand_as(values), "values")
