"""An engine in this process, and the three things that are measured on it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

from attn_backend.integrations.vllm import coverage, flags
from attn_backend.integrations.vllm.compare import CompareError
from attn_backend.integrations.vllm.compare.agreement import LISTED, Answer
from attn_backend.integrations.vllm.compare.workload import Tokens

Batch = Sequence[tuple[Tokens, str]]
"""Prompts, each with its cache salt."""


class Engine:
    def __init__(self, config: Any) -> None:
        self._engine = LLMEngine.from_vllm_config(config, flags.AS_A_SERVER, disable_log_stats=True)
        self._names = map(str, count())
        # Some backends refuse a cache only as they write it.
        self.first_token_seconds([0], "start")

    def backends(self) -> list[str]:
        return sorted(set(coverage.layer_backends(self._engine.model_executor).values()))

    def cache_formats(self) -> list[str]:
        """A checkpoint may choose its own, whatever the flag says."""
        ranks = self._engine.model_executor.collective_rpc(_cache_formats)
        return sorted(set().union(*ranks))

    def first_token_seconds(self, prompt: Tokens, salt: str) -> float:
        began = time.perf_counter()
        self._add(prompt, salt, max_tokens=1)
        list(self._steps())
        return time.perf_counter() - began

    def decode_speed(self, batch: Batch, output_len: int) -> float:
        """Tokens a second, from the last request's first token to the first request's last."""
        waiting = {
            self._add(prompt, salt, max_tokens=output_len, output_kind=RequestOutputKind.DELTA)
            for prompt, salt in batch
        }
        steps, tokens = self._steps(), 0
        began = ended = time.perf_counter()
        for outputs in steps:
            ended = time.perf_counter()
            if waiting:
                waiting -= {output.request_id for output in outputs}
                began = ended
            else:
                tokens += sum(len(output.outputs[0].token_ids) for output in outputs)
            if any(output.finished for output in outputs):
                break
        list(steps)
        if not tokens:
            raise CompareError(
                "a request ended before the last had begun, so the whole batch never decoded "
                "together; lower --batch-size or raise --output-len"
            )
        return tokens / (ended - began)

    def answers(self, batch: Batch, texts: Sequence[Tokens | int]) -> list[Answer]:
        """Decode each request's text. For a number, decode as many greedy tokens."""
        names = [
            self._add(
                prompt,
                salt,
                max_tokens=text if isinstance(text, int) else len(text),
                trace_decode_token_ids=None if isinstance(text, int) else text,
                logprobs=LISTED,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            for (prompt, salt), text in zip(batch, texts, strict=True)
        ]
        finished = {each.request_id: each.outputs[0] for step in self._steps() for each in step}
        return [_answer(finished[name]) for name in names]

    def stop(self) -> None:
        """Other ranks must free their memory before the next engine measures it."""
        if self._engine.vllm_config.parallel_config.world_size > 1:
            self._engine.engine_core.shutdown()

    def _add(self, prompt: Tokens, salt: str, **sampling: Any) -> str:
        name = next(self._names)
        (rendered,) = self._engine.renderer.render_cmpl(
            [{"prompt_token_ids": prompt, "cache_salt": salt}]
        )
        params = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        self._engine.add_request(name, rendered, params)
        return name

    def _steps(self) -> Iterator[list[Any]]:
        while self._engine.has_unfinished_requests():
            yield self._engine.step()


def _answer(output: Any) -> Answer:
    logprobs = [
        {token: entry.logprob for token, entry in position.items()} for position in output.logprobs
    ]
    return Answer(list(output.token_ids), logprobs)


def _cache_formats(worker: Any) -> set[str]:
    config = worker.vllm_config
    layers = coverage.attention_layers(config).values()
    names = {getattr(each, "kv_cache_dtype", config.cache_config.cache_dtype) for each in layers}
    unquantised = str(config.model_config.dtype).removeprefix("torch.")
    return {unquantised if name == "auto" else name for name in names}
