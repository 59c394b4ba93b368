"""Write a target's cubins, without a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from attn_backend.jit import cache
from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.cuda.variant import cache_write_source, planner_source
from attn_backend.kernels.selection import FAMILIES, families_on
from attn_backend.spec import FP8, Card, Limits, Problem

# Shared memory that a block may take, in KiB.
_SHARED_KIB = {
    60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227,
    100: 227, 103: 227, 120: 99, 121: 99,
}  # fmt: skip
TARGETS = {
    f"sm_{number}": Card(
        vendor="nvidia",
        name=f"sm_{number}",
        capability=divmod(number, 10),
        multiprocessors=1,  # It sizes launches, and no kernel's source.
        shared_bytes=kib * 1024,
    )
    for number, kib in _SHARED_KIB.items()
}


def compile_all(arch: str, out_dir: Path) -> list[Path]:
    """The common kernels of the target's own family."""
    card = TARGETS[arch]
    family = FAMILIES[families_on(card)[0]]
    assert isinstance(family, CudaFamily)

    def write(name: str, source: Source) -> Path:
        path = out_dir / f"{family.name}-{name}.cubin"
        path.write_bytes(cache.cubin(source, family.target(card).arch))
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, *zip(*_common_sources(family, card), strict=True)))


def _common_sources(family: CudaFamily, card: Card) -> Iterator[tuple[str, Source]]:
    """The kernels, by name, of models that have no softcap and no small window."""
    isa = family.target(card).isa
    label, half = ("bf16", torch.bfloat16) if isa >= 80 else ("fp16", torch.float16)
    yield "plan", planner_source(isa)
    dtypes = {label: half, "fp8": FP8}
    for label, dtype in dtypes.items():
        yield f"write_cache-{label}", cache_write_source(half, dtype, isa)
    # The released names of the files: a step of decodes alone, and any step.
    steps = {"lean": 1, "mixed": 1024}
    for head_size, label, step in itertools.product((64, 128, 256), dtypes, steps):
        problem = Problem(
            q_heads=8,
            kv_heads=1,
            head_size=head_size,
            value_size=head_size,
            q_dtype=dtypes[label],
            kv_dtype=dtypes[label],
            out_dtype=half,
        )
        variant = family.variant(card, problem, Limits(requests=1, tokens=steps[step]))
        yield f"{step}-{label}-{head_size}", variant.source
