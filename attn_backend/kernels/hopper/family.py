"""What the family serves, and its entry points."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from attn_backend.jit import cache
from attn_backend.jit.source import Source
from attn_backend.kernels.hopper import variants
from attn_backend.kernels.hopper.cache_write import CacheWriter
from attn_backend.kernels.hopper.planner import GROUP_KEYS
from attn_backend.kernels.hopper.schedule import HopperSchedule
from attn_backend.kernels.hopper.tuning import tune
from attn_backend.spec import FP8, CacheWrite, Card, Limits, Problem

_HEAD_SIZES = (64, 128, 256)


class HopperFamily:
    name = "hopper"

    def __init__(self) -> None:
        self._cache_writer = CacheWriter()

    def refusal(self, card: Card, problem: Problem) -> str | None:
        if problem.q_dtype == torch.float32:
            return "it takes float16, bfloat16 or FP8 queries, not float32"
        if problem.head_size not in _HEAD_SIZES:
            return f"it takes heads of 64, 128 or 256, not {problem.head_size}"
        if problem.value_size != problem.head_size:
            return f"it needs V's heads as large as K's {problem.head_size}"
        if problem.page_size is not None and problem.page_size % GROUP_KEYS:
            return f"it takes pages that are multiples of {GROUP_KEYS}, not {problem.page_size}"
        if problem.group_size > variants.LARGEST_GROUP:
            return f"it takes at most {variants.LARGEST_GROUP} query heads per KV head"
        if problem.alibi:
            return "it has no ALiBi"
        if not problem.aligned:
            return "it needs every row to start on a 16-byte boundary"
        return None

    def schedule(self, problem: Problem, limits: Limits, device: torch.device) -> HopperSchedule:
        return HopperSchedule(problem, limits, device, tune(problem, limits))

    def write_cache(self, write: CacheWrite) -> None:
        self._cache_writer.write(write)


def common_sources() -> Iterator[tuple[str, Source]]:
    """The kernels, by name, of bf16 models that have no softcap and no small window."""
    bf16 = torch.bfloat16
    yield "plan", variants.PLANNER
    dtypes = {"bf16": (bf16, bf16), "fp8": (FP8, FP8)}
    for label, (_, kv_dtype) in dtypes.items():
        yield f"write_cache-{label}", variants.cache_write_source(bf16, kv_dtype)
    for head_size, label, query_len in itertools.product(_HEAD_SIZES, dtypes, (1, 1024)):
        q_dtype, kv_dtype = dtypes[label]
        problem = Problem(
            q_heads=8,
            kv_heads=1,
            head_size=head_size,
            value_size=head_size,
            q_dtype=q_dtype,
            kv_dtype=kv_dtype,
            out_dtype=bf16,
        )
        tuning = tune(problem, Limits(requests=1, tokens=query_len))
        source = variants.attention_variant(problem, tuning).source
        yield f"{source.entry}-{label}-{head_size}", source


def compile_all(arch: str, out_dir: Path) -> list[Path]:
    """Write the cubins of `common_sources`. It needs no GPU."""
    if arch not in ("sm_90", variants.ARCH):
        raise ValueError(f"the hopper family builds for sm_90 alone, not for {arch}")
    out_dir.mkdir(parents=True, exist_ok=True)

    def write(name: str, source: Source) -> Path:
        path = out_dir / f"hopper-{name}.cubin"
        path.write_bytes(cache.cubin(source, variants.ARCH))
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, *zip(*common_sources(), strict=True)))
