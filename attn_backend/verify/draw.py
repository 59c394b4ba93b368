"""Draw random cases for one compiled kernel: all that is chosen at run time varies."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import get_args

import torch

from attn_backend.spec import FLOATS, FP8, FP8S
from attn_backend.verify.case import Case, Descales, Layout, Logits, Strides

_GROUP_SIZES = (1, 2, 4, 5, 7, 8, 16, 64)
_PAGE_SIZES = (16, 48, 256)
_LOGITS: tuple[Logits, ...] = (
    *("normal", "sharp", "large", "huge"),  # `attn-backend check` takes these four.
    *("normal", "early_peak", "rising", "normal", "late_peak", "falling", "normal"),
)
_TILE_EDGES = (16, 64, 128, 192, 256, 512)


@dataclass(frozen=True)
class Variant:
    """The choices that can cost a tuned family a compile."""

    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    head_size: int
    decode_rows: int | None = None
    """The bound on queries times group size that selects the decode kernel; None for prefill."""
    large_groups: bool = False
    """Whether the prefill kernel gets more than 8 query heads per KV head."""
    out_dtype: torch.dtype | None = None
    small_window: bool = False
    softcap: bool = False
    batch_invariant: bool = False

    def __str__(self) -> str:
        def short(dtype: torch.dtype) -> str:
            return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")

        parts = [
            f"q_{short(self.q_dtype)}",
            f"kv_{short(self.kv_dtype)}",
            self.out_dtype and f"out_{short(self.out_dtype)}",
            f"d{self.head_size}",
            f"decode{self.decode_rows}" if self.decode_rows else "mixed",
            self.large_groups and "large_groups",
            self.small_window and "window",
            self.softcap and "softcap",
            self.batch_invariant and "invariant",
        ]
        return "-".join(part for part in parts if isinstance(part, str))


def draw(variant: Variant, seed: int, device: torch.device) -> Case:
    """A case sized for `device`. Consecutive seeds step through layouts, logits and batches."""
    rng = random.Random(f"{variant} {seed}")
    ragged = rng.random() < 0.3
    if variant.decode_rows:
        group_size = rng.choice([size for size in _GROUP_SIZES if size <= variant.decode_rows])
    else:
        group_size = rng.choice([s for s in _GROUP_SIZES if (s > 8) == variant.large_groups])
    most_queries = (600 if device.type == "cuda" else 150) // (4 if group_size > 16 else 1)
    if variant.decode_rows:
        most_queries = variant.decode_rows // group_size
        if ragged and most_queries > 1:
            most_queries -= 1  # The longest ragged request owns one more row than it uses.
        else:
            ragged = False
    most_keys = 12_000 if device.type == "cuda" else 700

    layouts: tuple[Layout, ...] = ("paged", "packed", "paged", "padded", "paged")
    quantised = variant.kv_dtype in FP8S
    return Case(
        lengths=_lengths(rng, seed % 4, most_queries, most_keys),
        layout=layouts[seed % len(layouts)],
        page_size=rng.choice(_PAGE_SIZES),
        strides=rng.choice(get_args(Strides)),
        ragged=ragged,
        bounded=variant.decode_rows is not None,
        q_dtype=variant.q_dtype,
        kv_dtype=variant.kv_dtype,
        out_dtype=variant.out_dtype,
        kv_heads=rng.choice((1, 2, 3) if group_size < 16 and device.type == "cuda" else (1, 2)),
        group_size=group_size,
        head_size=variant.head_size,
        causal=rng.random() < 0.7,
        window=_window(rng, variant.small_window),
        sinks=rng.choice((None, None, *FLOATS)),
        softcap=rng.choice((2.0, 30.0)) if variant.softcap else 0.0,
        scale=rng.choice((None, "request", round(rng.uniform(0.02, 0.2), 4))),
        descales=rng.choice(get_args(Descales)) if quantised or rng.random() < 0.2 else None,
        num_splits=rng.choice((0, 0, 0, 1, 2, 5, 32)),
        batch_invariant=variant.batch_invariant,
        lse=rng.random() < 0.8,
        logits=_LOGITS[seed % len(_LOGITS)],
        seed=rng.randrange(2**31),
    )


def _window(rng: random.Random, small: bool) -> tuple[int, int]:
    if small:
        return rng.choice(((127, 0), (127, 0), (0, 0), (rng.randrange(100), rng.randrange(28))))
    return rng.choice(((-1, -1), (-1, -1), (-1, -1), (-1, 37), (4095, 0), (4500, 70), (4100, -1)))


def _lengths(
    rng: random.Random, kind: int, most_queries: int, most_keys: int
) -> tuple[tuple[int, int], ...]:
    def up_to(most: int) -> int:
        """Log-uniform, and often beside the edge of a tile."""
        if rng.random() < 0.3:
            return min(rng.choice(_TILE_EDGES) + rng.randint(-1, 1), most)
        return round(most ** rng.random())

    def decode() -> tuple[int, int]:
        return up_to(min(most_queries, 3)), up_to(most_keys // 2)

    def chunk() -> tuple[int, int]:
        queries = up_to(most_queries)
        return queries, queries + rng.choice((0, up_to(most_keys // 4)))

    long_keys = rng.randint(most_keys // 2, most_keys)
    lengths = [(most_queries, most_queries + up_to(most_keys // 4))]
    if kind == 0:  # A busy server's step.
        lengths += [decode() for _ in range(rng.randint(2, 8))] + [chunk(), chunk()]
    elif kind == 1:  # Skewed: one request has most of the keys.
        lengths += [(1, long_keys)] + [(1, up_to(40)) for _ in range(rng.randint(2, 6))]
    elif kind == 2:  # Too little work to fill a card without splitting the keys.
        lengths = [(most_queries, long_keys)]
    else:  # Requests that lack queries, keys or both, or have more queries than keys.
        lengths += [(0, 0), (0, up_to(300)), (up_to(most_queries), 0), decode()]
        lengths += [(most_queries, most_queries // 3)]
    rng.shuffle(lengths)
    return tuple(lengths)
