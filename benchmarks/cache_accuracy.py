"""How far each cache format moves a real model's predictions, through vLLM. It needs no GPU."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch

from attn_backend.integrations.vllm import use_cpu_if_no_gpu
from benchmarks.caches import FORMATS, accuracy_rows
from benchmarks.results import Record, add_result_options, provenance, save
from benchmarks.tables import plain_table

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
TOPICS = ("execmodel", "types", "formatstrings", "specialnames")
"""Of Python's language reference, which is English that every installation has."""
COMPARED = 5  # as in `attn-backend compare`


def predictions(model: str, cache: str, texts: Sequence[str], tokens: int) -> list[torch.Tensor]:
    """For each text, the log-probabilities of the whole vocabulary after each token."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        attention_backend="attn_backend",
        kv_cache_dtype=cache,
        dtype="float32" if use_cpu_if_no_gpu() else "bfloat16",
        enforce_eager=True,
        max_model_len=tokens + 1,
        max_num_batched_tokens=tokens + 1,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**29,
    )
    states: list[torch.Tensor] = []
    llm.apply_model(lambda net: net.register_forward_hook(lambda *call: states.append(call[2])))
    found = []
    for text in texts:
        prompt = llm.get_tokenizer().encode(text)[:tokens]
        states.clear()
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1), use_tqdm=False)
        assert [len(each) for each in states] == [len(prompt)], "the prompt took several steps"
        found += llm.apply_model(lambda net: _logprobs(net, states[0]))
    return found


@torch.no_grad()
def _logprobs(net: Any, states: torch.Tensor) -> torch.Tensor:
    return net.compute_logits(states).float().log_softmax(-1).cpu()


def distance(exact: Sequence[torch.Tensor], found: Sequence[torch.Tensor]) -> Record:
    """Means over the positions, in nats."""
    kl, gaps, same = [], [], []
    for p, q in zip(exact, found, strict=True):
        kl.append((p.exp() * (p - q)).sum(-1))
        likeliest = p.topk(COMPARED)
        gaps.append((likeliest.values - q.gather(-1, likeliest.indices)).abs().mean(-1))
        same.append((p.argmax(-1) == q.argmax(-1)).float())
    means = (float(torch.cat(each).mean()) for each in (kl, gaps, same))
    return dict(zip(("kl", "gap", "same_top_token"), means, strict=True)) | {
        "positions": sum(map(len, exact))
    }


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cache_accuracy", description=__doc__
    )
    quantised = [name for name in FORMATS if name != "bf16"]
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--caches", nargs="+", choices=quantised, default=quantised)
    parser.add_argument("--texts", type=int, choices=range(1, len(TOPICS) + 1), default=2)
    parser.add_argument("--tokens", type=int, default=2048, help="of each text (%(default)s)")
    add_result_options(parser, "cache_accuracy.json")
    options = parser.parse_args(arguments)

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The model must be in this process.
    card = "CPU" if use_cpu_if_no_gpu() else torch.cuda.get_device_name()
    results: Record = {"suite": "cache_accuracy", "card": card, **provenance(options.commit)}
    results |= {"tokens": options.tokens, "runs": []}
    texts = [" ".join(topics[name].split()) for name in TOPICS[: options.texts]]
    for model in options.models:
        exact = predictions(model, "auto", texts, options.tokens)
        for cache in options.caches:
            gc.collect()
            found = predictions(model, cache, texts, options.tokens)
            results["runs"].append({"model": model, "cache": cache, **distance(exact, found)})
            save(results, options.out)
    print(plain_table(accuracy_rows(results)))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
