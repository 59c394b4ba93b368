"""Batches of random prompts, and an engine's throughput on them."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from benchmarks.results import Record

if TYPE_CHECKING:
    from vllm import LLM

WARM_UP_TOKENS = 16384
WARM_UP_OUTPUTS = 8
MOST_RERUNS = 2


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt: int
    output: int
    repeats: int = 1
    """Timed runs on each engine."""

    @property
    def counted_tokens(self) -> int:
        """Output tokens, or prompt tokens if nothing is decoded."""
        return self.requests * (self.prompt if self.output == 1 else self.output)


WORKLOADS = {
    "prompt": Workload(requests=1, prompt=8192, output=1, repeats=5),
    "generate": Workload(requests=1, prompt=32, output=128, repeats=3),
    "batch": Workload(requests=32, prompt=8192, output=256),
}


def run_workload(llm: LLM, workload: Workload) -> float:
    """Seconds from the first request to the last token."""
    from vllm import SamplingParams

    rng, vocabulary = random.Random(0), range(llm.model_config.get_vocab_size())
    prompts = [
        {"prompt_token_ids": rng.choices(vocabulary, k=workload.prompt)}
        for _ in range(workload.requests)
    ]
    sampling = SamplingParams(
        max_tokens=workload.output, temperature=0, ignore_eos=True, detokenize=False
    )
    began = time.perf_counter()
    answers = llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - began
    lengths = {len(answer.outputs[0].token_ids) for answer in answers}
    if lengths != {workload.output}:
        raise RuntimeError(f"asked for {workload.output} tokens a request, and got {lengths}")
    return seconds


def throughput(llm: LLM, workloads: Mapping[str, Workload]) -> Iterator[Record]:
    """A record for each timed run.

    A short warm-up misses some batch sizes, and the model's own Triton kernels compile when they
    first meet one. That would count against the first backend only, so such a run is done again.
    """
    from triton import knobs

    compiled: list[bool] = []

    def note_compile(*, cache_hit: bool, **_: Any) -> None:
        compiled.append(not cache_hit)

    knobs.compilation.listener = note_compile
    for name, workload in workloads.items():
        prompt = min(workload.prompt, WARM_UP_TOKENS // workload.requests)
        output = min(workload.output, WARM_UP_OUTPUTS)
        run_workload(llm, replace(workload, prompt=prompt, output=output))
        for _ in range(workload.repeats):
            for _ in range(1 + MOST_RERUNS):
                compiled.clear()
                seconds = run_workload(llm, workload)
                if not any(compiled):
                    break
            yield {"workload": name, "tokens_per_second": workload.counted_tokens / seconds}
