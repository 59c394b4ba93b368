"""Generate text through the real engine: on the GPU if there is one, else on the CPU."""

from __future__ import annotations

import os
from typing import Any

from attn_backend.integrations.vllm import use_cpu_if_no_gpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Why is the sky blue? Answer in one sentence.")


def main() -> None:
    settings: dict[str, Any] = {}
    if use_cpu_if_no_gpu():
        # One process spares two more imports of vLLM, and few CPUs are fast in bfloat16.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        settings["dtype"] = "float32"

    from vllm import LLM, SamplingParams  # vLLM picks its platform here, so after the switch.

    llm = LLM(
        MODEL, attention_backend="attn_backend", max_model_len=512, enforce_eager=True, **settings
    )
    answers = llm.chat(
        [[{"role": "user", "content": question}] for question in QUESTIONS],
        SamplingParams(temperature=0, max_tokens=40),
        use_tqdm=False,
    )
    for question, answer in zip(QUESTIONS, answers, strict=True):
        print(f"\n> {question}\n{answer.outputs[0].text.strip()}")
