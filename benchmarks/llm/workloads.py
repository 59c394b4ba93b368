"""Batches of random prompts, and an engine's time on them."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from benchmarks.results import Record

if TYPE_CHECKING:
    from vllm import LLM

WARM_UP_TOKENS = 24576  # more than one step takes
WARM_UP_OUTPUTS = 8
MOST_RERUNS = 2


@dataclass(frozen=True, kw_only=True)
class Workload:
    groups: int = 1
    requests: int
    """Of each group."""
    shared: int = 0
    """Tokens that begin every prompt of a group."""
    own: int
    output: int

    @property
    def about(self) -> str:
        requests = f"{self.requests} request{'s' * (self.requests > 1)}"
        if not self.shared:
            return f"{requests} of {self.own:,} tokens"
        groups = f"{self.groups} groups of " * (self.groups > 1)
        return f"{groups}{requests} that share {self.shared:,} tokens"

    @property
    def cached_tokens(self) -> int:
        """What the KV cache holds at the end."""
        return self.groups * (self.shared + self.requests * (self.own + self.output))

    def prompts(self, vocabulary: int) -> list[list[int]]:
        rng = random.Random(0)
        prefixes = [rng.choices(range(vocabulary), k=self.shared) for _ in range(self.groups)]
        return [
            prefix + rng.choices(range(vocabulary), k=self.own)
            for prefix in prefixes
            for _ in range(self.requests)
        ]


USUAL_WORKLOADS = {
    "single": Workload(requests=1, own=8192, output=128),
    "batch": Workload(requests=16, own=8192, output=256),
    "long": Workload(requests=1, own=120_000, output=128),
    "agents": Workload(requests=64, shared=24576, own=256, output=256),
    "rollouts": Workload(groups=16, requests=16, shared=4096, own=1, output=256),
    "chat": Workload(requests=256, own=256, output=256),
}
WORKLOADS = USUAL_WORKLOADS | {
    "prompt": Workload(requests=1, own=8192, output=1),
    "generate": Workload(requests=1, own=32, output=128),
}


def generate(llm: LLM, prompts: list[list[int]], output: int) -> tuple[float, int]:
    """Seconds to the last token, and the most tokens of a prompt that missed the prefix cache."""
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(max_tokens=output, temperature=0, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    answers = llm.generate(requests, sampling, use_tqdm=False)
    seconds = time.perf_counter() - began
    lengths = {len(answer.outputs[0].token_ids) for answer in answers}
    if lengths != {output}:
        raise RuntimeError(f"asked for {output} tokens a request, and got {lengths}")
    return seconds, max(len(a.prompt_token_ids) - (a.num_cached_tokens or 0) for a in answers)


def run_phases(llm: LLM, workload: Workload) -> Record:
    """Prefill into an empty prefix cache, and then decode from the cached prompts."""
    prompts = workload.prompts(llm.model_config.get_vocab_size())
    if not llm.reset_prefix_cache():
        raise RuntimeError("vLLM did not empty its prefix cache, so a prefill cannot be timed")
    prefill, _ = generate(llm, prompts, 1)
    decode, uncached = generate(llm, prompts, workload.output) if workload.output > 1 else (0, 0)
    return {"prefill_seconds": prefill, "decode_seconds": decode, "uncached_tokens": uncached}


def warm_up(llm: LLM, workloads: Iterable[Workload]) -> Iterable[Record]:
    """Each workload with all its requests, but shorter."""
    for workload in workloads:
        share = min(1, WARM_UP_TOKENS / replace(workload, output=0).cached_tokens)
        shared, own = int(share * workload.shared), max(1, int(share * workload.own))
        output = min(workload.output, WARM_UP_OUTPUTS)
        run_phases(llm, replace(workload, shared=shared, own=own, output=output))
    return ()


def timed_runs(llm: LLM, name: str, workload: Workload, repeats: int) -> Iterator[Record]:
    """A record for each run.

    The warm-up misses some batch sizes, and the model's own Triton kernels compile when they
    first meet one. That would count against the first backend only, so such a run is done again.
    """
    from triton import knobs

    compiled: list[bool] = []

    def note_compile(*, cache_hit: bool, **_: Any) -> None:
        compiled.append(not cache_hit)

    knobs.compilation.listener = note_compile
    for _ in range(repeats):
        for _ in range(1 + MOST_RERUNS):
            compiled.clear()
            record = run_phases(llm, workload)
            if not any(compiled):
                break
        yield {"workload": name} | record
