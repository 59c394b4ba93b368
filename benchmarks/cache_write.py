"""Device time of storing new tokens: our cache write against the one that FA3's backend uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from attn_backend import write_cache
from attn_backend.spec import FP8
from benchmarks.cases import DTYPES, Layer
from benchmarks.inputs import sets_to_rotate
from benchmarks.llm.setup import FA3, OURS
from benchmarks.results import Record, describe_failure
from benchmarks.runner import Runner
from benchmarks.timing import capture, time_graphs

LAYERS = {"gpt-oss-20b": Layer(64, 8, 64), "llama-8b": Layer(32, 8, 128)}
TOKENS = (1, 64, 1024, 8192)
PAGE_SIZE = 16
DESCALE = 0.25  # A power of two, so that every correct kernel stores the same bits.


def _ours(*tensors: torch.Tensor, descale: torch.Tensor) -> None:
    scale = descale if tensors[2].dtype == FP8 else None
    write_cache(*tensors, k_descale=scale, v_descale=scale)


def _vllm(*tensors: torch.Tensor, descale: torch.Tensor) -> None:
    from vllm._custom_ops import reshape_and_cache_flash

    key, value, key_cache, value_cache, slots = tensors
    dtype = "auto"
    if key_cache.dtype == FP8:  # vLLM holds an FP8 cache as bytes.
        dtype = "fp8"
        key_cache, value_cache = key_cache.view(torch.uint8), value_cache.view(torch.uint8)
    reshape_and_cache_flash(key, value, key_cache, value_cache, slots, dtype, descale, descale)


WRITERS: dict[str, Callable[..., None]] = {OURS: _ours, FA3: _vllm}


def time_cache_writes(layer: Layer, kv: str, tokens: int, device: str) -> Iterator[Record]:
    """One record per writer. K and V are views of a fused projection, as in a model."""
    row = (layer.kv_heads, 2 * layer.head_size)
    sets = sets_to_rotate(tokens * math.prod(row) * torch.bfloat16.itemsize)
    heads = [layer.q_heads, layer.kv_heads, layer.kv_heads]
    fused = torch.randn(
        (sets, tokens, sum(heads), layer.head_size), dtype=torch.bfloat16, device=device
    )
    _, key, value = fused.split(heads, dim=2)
    pages = math.ceil(tokens / PAGE_SIZE)
    first_slots = PAGE_SIZE * torch.randperm(pages, device=device)
    slots = (first_slots[:, None] + torch.arange(PAGE_SIZE, device=device)).flatten()[:tokens]
    descale = torch.tensor(DESCALE, device=device)
    expected = torch.cat([key, value], dim=-1) / (DESCALE if kv == "fp8" else 1)
    expected = expected.to(DTYPES[kv]).float()

    def runner(write: Callable[..., None]) -> Runner:
        cache = torch.empty((sets, pages, PAGE_SIZE, *row), dtype=DTYPES[kv], device=device)

        def store(index: int) -> None:
            write(key[index], value[index], *cache[index].chunk(2, dim=-1), slots, descale=descale)

        return Runner("", store, cache)

    graphs, caches = {}, {}
    for backend, write in WRITERS.items():
        try:
            writer = runner(write)
            graphs[backend], caches[backend] = capture(writer), writer.out
        except Exception as error:
            yield {"backend": backend, "failure": describe_failure(error)}
    for backend, us in zip(graphs, time_graphs([*graphs.values()]), strict=True):
        if torch.equal(caches[backend].float().flatten(1, 2)[:, slots], expected):
            yield {"backend": backend, "call": f"GPU, write {tokens} tokens", "us": us}
        else:
            yield {"backend": backend, "failure": f"a write of {tokens} tokens stored wrong values"}
