"""CPU time of a backend's calls, taken while a real engine makes them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import TYPE_CHECKING, Any

from benchmarks.llm.workloads import Workload, generate
from benchmarks.results import Record

if TYPE_CHECKING:
    from vllm import LLM

STEP_TOKENS = 512
"""The engine's max_num_batched_tokens. It cuts MIXED into some 64 steps that run eagerly."""
MIXED = Workload(requests=32, own=1024, output=8)
DECODE = Workload(requests=32, own=16, output=64)


def host_calls(llm: LLM, mixed: Workload = MIXED, decode: Workload = DECODE) -> Iterator[Record]:
    """Median microseconds of each call. Decode steps replay a graph, so they only build."""
    backend = llm.llm_engine.vllm_config.attention_config.backend.get_class()
    layer, builder = backend.get_impl_cls(), backend.get_builder_cls()

    def run(workload: Workload) -> None:
        generate(llm, workload.prompts(llm.model_config.get_vocab_size()), workload.output)

    run(mixed)
    with (
        _timed(layer, "forward") as forwards,
        _timed(layer, "do_kv_cache_update") as writes,
        _timed(builder, "build") as mixed_builds,
    ):
        run(mixed)
    with _timed(builder, "build") as decode_builds:
        run(decode)
    for call, samples in {
        "layer forward": forwards,
        "layer cache write": writes,
        "build, mixed step": mixed_builds,
        "build, decode step": decode_builds,
    }.items():
        yield {"call": call, "us": median(samples), "samples": len(samples)}


@contextmanager
def _timed(owner: type, method: str) -> Iterator[list[float]]:
    original = getattr(owner, method)
    samples: list[float] = []

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = original(*args, **kwargs)
        samples.append(1e6 * (time.perf_counter() - began))
        return result

    setattr(owner, method, timed)
    try:
        yield samples
    finally:
        setattr(owner, method, original)
