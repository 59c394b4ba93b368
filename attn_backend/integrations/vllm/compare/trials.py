"""Run the stock backend, which settles the workload and writes the text, and then ours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from attn_backend.integrations.vllm import NAME, flags
from attn_backend.integrations.vllm.compare import CompareError, agreement
from attn_backend.integrations.vllm.compare.agreement import Answer, Difference
from attn_backend.integrations.vllm.compare.engine import Batch, Engine
from attn_backend.integrations.vllm.compare.process import Progress, run_apart
from attn_backend.integrations.vllm.compare.prompts import Prompt
from attn_backend.integrations.vllm.compare.report import Figures, Report
from attn_backend.integrations.vllm.compare.workload import Room, Sizes, Workload, choose
from attn_backend.serving.yarn import BASE_LENGTH_KEY, FACTORS_KEY

_ONLY_OURS = (FACTORS_KEY, BASE_LENGTH_KEY)
"""Keys of `additional_config` that are refused under another backend."""


@dataclass(frozen=True)
class Options:
    asked: Sizes
    usual: Sizes
    prompts: Sequence[Prompt]
    repeats: int


@dataclass(frozen=True)
class _Reference:
    card: str
    workload: Workload
    figures: Figures
    answers: list[Answer]
    noise: Difference
    notes: list[str]


class _NoStart(CompareError):
    pass


def compare(
    model: str, vllm_flags: Sequence[str], options: Options, progress: Progress, logs: Path
) -> Report:
    arguments = _measurable(flags.engine_arguments("compare", model, vllm_flags))
    stock, notes = _for_stock(arguments), []

    def run(name: str, trial: Any, *inputs: object) -> Any:
        log = logs / f"{name}.log"
        try:
            return run_apart(partial(trial, *inputs), lambda step: progress(f"{name}: {step}"), log)
        except _NoStart as error:
            raise _NoStart(
                f"vLLM does not start on the {name} backend: {error}\nSee {log}"
            ) from None

    try:
        reference = run("stock", _stock_trial, stock, options)
    except _NoStart:
        # Which formats stock reads depends on the card and the model, so only a start can tell.
        if stock.kv_cache_dtype == "auto":
            raise
        notes.append(
            f"Stock does not start with --kv-cache-dtype {stock.kv_cache_dtype} here, "
            "so it ran on its default cache."
        )
        stock.kv_cache_dtype = "auto"
        reference = run("stock", _stock_trial, stock, options)

    flags.select_backend(arguments)
    figures, answers = run("attn_backend", _our_trial, arguments, reference, options.repeats)
    return Report(
        model=model,
        card=reference.card,
        workload=reference.workload,
        prompts_in_file=len(options.prompts),
        stock=reference.figures,
        ours=figures,
        difference=agreement.difference(reference.answers, answers),
        noise=reference.noise,
        notes=[*notes, *reference.notes, *_said_at_start_up(logs / "attn_backend.log")],
    )


def _measurable(arguments: Any) -> Any:
    if arguments.data_parallel_size > 1 or arguments.nnodes > 1:
        raise CompareError(
            "it measures one replica on one machine; drop --data-parallel-size and --nnodes"
        )
    if arguments.logprobs_mode != "raw_logprobs" or 0 <= arguments.max_logprobs < agreement.LISTED:
        raise CompareError(
            f"it needs {agreement.LISTED} raw logprobs; drop --logprobs-mode and --max-logprobs"
        )
    if current_platform.is_cpu():
        if arguments.dtype == "bfloat16":
            raise CompareError(
                "with no GPU, stock runs in Triton's interpreter, which multiplies bfloat16 "
                "wrongly; use --dtype float32"
            )
        arguments.dtype = "float32" if arguments.dtype == "auto" else arguments.dtype
    arguments.enable_trace_replay = True
    return arguments


def _for_stock(arguments: Any) -> Any:
    """The backend that the flags name, if it is not ours. Otherwise vLLM's choice."""
    stock, named = deepcopy(arguments), flags.named_backend(arguments)
    if named in (None, NAME):
        # vLLM's choice on a CPU needs a library that its CUDA wheel lacks.
        flags.select_backend(stock, "TRITON_ATTN" if current_platform.is_cpu() else None)
    kinds = stock.attention_config.backend_per_kind
    for kind in [kind for kind, backend in kinds.items() if backend.name == NAME]:
        del kinds[kind]
    speculation = stock.speculative_config or {}
    if str(speculation.get("attention_backend")).upper() == NAME:
        del speculation["attention_backend"]
    for key in _ONLY_OURS:
        stock.additional_config.pop(key, None)
    return stock


def _stock_trial(arguments: Any, options: Options, progress: Progress) -> _Reference:
    progress("starting vLLM")
    config = _started(arguments.create_engine_config, flags.AS_A_SERVER)
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder:
        raise CompareError("it needs a decoder-only model that generates text")
    tokenizer, vocabulary = cached_tokenizer_from_config(model), model.get_vocab_size()
    own = {prompt.place: prompt.tokens(tokenizer, vocabulary) for prompt in options.prompts}

    def fit(cache_tokens: float) -> Workload:
        requests = config.scheduler_config.max_num_seqs
        room = Room(vocabulary, model.max_model_len, requests, cache_tokens)
        return choose(options.asked, options.usual, room, own)

    fit(math.inf)  # A start takes minutes, so refuse what can be refused before it.
    engine = _started(Engine, config)
    workload = fit(config.cache_config.kv_cache_size_tokens or math.inf)
    texts = [workload.output_len] * 2 * len(workload.separate)
    figures, answers = _measure(engine, config, workload, texts, options.repeats, progress)
    progress("scoring against itself")
    noise = _noise(engine, workload, answers)
    engine.stop()
    card = "the CPU" if current_platform.is_cpu() else current_platform.get_device_name()
    return _Reference(card, workload, figures, answers, noise, _caveats(config))


def _our_trial(
    arguments: Any, reference: _Reference, repeats: int, progress: Progress
) -> tuple[Figures, list[Answer]]:
    progress("starting vLLM")
    config = _started(arguments.create_engine_config, flags.AS_A_SERVER)
    engine = _started(Engine, config)
    if NAME not in (backends := engine.backends()):
        raise CompareError(
            "this model ignores --attention-backend, so there is nothing to compare: "
            f"vLLM runs it on {', '.join(backends) or 'no attention at all'}"
        )
    texts = [answer.tokens for answer in reference.answers]
    results = _measure(engine, config, reference.workload, texts, repeats, progress)
    engine.stop()
    return results


def _started(make: Any, argument: object) -> Any:
    try:
        return make(argument)
    except Exception as error:
        raise _NoStart(str(error) or repr(error)) from error


def _batches(workload: Workload) -> dict[str, Batch]:
    return {
        "nothing shared": [(prompt, str(n)) for n, prompt in enumerate(workload.separate)],
        "a shared prefix": [(prompt, "shared") for prompt in workload.shared],
    }


def _measure(
    engine: Engine,
    config: Any,
    workload: Workload,
    texts: Sequence[Any],
    repeats: int,
    progress: Progress,
) -> tuple[Figures, list[Answer]]:
    """Scoring a batch also warms the engine up, and leaves the prompts in the prefix cache."""
    answers: list[Answer] = []
    speeds = []
    for name, batch in _batches(workload).items():
        progress(f"scoring, with {name}")
        answers += engine.answers(batch, texts[len(answers) :][: len(batch)])
        progress(f"timing decode, with {name}")
        speeds.append(
            median(engine.decode_speed(batch, workload.output_len) for _ in range(repeats))
        )
    progress("timing the first token")
    _, *waits = (
        engine.first_token_seconds(workload.typical, f"cold {run}") for run in range(1 + repeats)
    )
    figures = Figures(
        backends=engine.backends(),
        cache_formats=engine.cache_formats(),
        first_token_ms=1000 * median(waits),
        decode_tokens_per_s=speeds[0],
        shared_decode_tokens_per_s=speeds[1],
        cache_tokens=config.cache_config.kv_cache_size_tokens,
    )
    return figures, answers


def _noise(engine: Engine, workload: Workload, answers: Sequence[Answer]) -> Difference:
    """Score the second half of some answers again, with the first half in the prompt.

    The batch is then smaller, and prefill computes what decode did, so the sums round otherwise.
    """
    half, count = workload.output_len // 2, -(-len(workload.separate) // 2)
    pairs = list(zip(workload.separate, answers, strict=False))[:count]
    batch = [(prompt + answer.tokens[:half], "again") for prompt, answer in pairs]
    ends = [answer.after(half) for _, answer in pairs]
    return agreement.difference(ends, engine.answers(batch, [end.tokens for end in ends]))


def _caveats(config: Any) -> list[str]:
    caveats = {
        "On the CPU, the speeds say nothing of a GPU's.": current_platform.is_cpu(),
        "Prefix caching is off, so no prefix is shared.": (
            not config.cache_config.enable_prefix_caching
        ),
        "Dummy weights give nearly equal logits, so their agreement proves little.": (
            config.load_config.load_format == "dummy"
        ),
    }
    return [caveat for caveat, holds in caveats.items() if holds]


def _said_at_start_up(log: Path) -> list[str]:
    """Our own lines of the log: the kernel family, and any warning."""
    lines = (line.rpartition("] ")[2] for line in log.read_text(errors="replace").splitlines())
    return list(dict.fromkeys(line for line in lines if line.startswith("attn_backend ")))
