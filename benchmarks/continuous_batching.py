"""Time transformers' continuous batching on our kernels and on its paged SDPA, and check families.

The timed model has Llama 3.1 8B's layers and random weights. Both sides run one workload, and SDPA
is held to the best of several settings. Each family is checked on the same lengths, in a process of
its own, with a small Llama and a small gpt-oss.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import torch
import transformers

from attn_backend.kernels.selection import FAMILIES, KERNEL_VARIABLE
from benchmarks.results import Record, add_result_options, describe_failure, provenance, save
from benchmarks.tables import RATIO, Table, figure, plain_table, quotient

OURS = "attn_backend"
TARGET = 1.3
COMPILE_LIMIT_S = 120.0  # for a run that compiles, or shares the card
PAGE_SIZE = 256  # transformers' default
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.12,  # Sharp attention, so that a wrong key shows.
}
# Every token takes every expert, so that rounding cannot choose another.
GPT_OSS = {"sliding_window": 128, "num_local_experts": 2, "num_experts_per_tok": 2}
CHECKED = {"llama": SMALL | {"head_dim": 128}, "gpt_oss": SMALL | GPT_OSS}
ERROR_FACTOR = 3.0
"""Our worst log-probability may be this many times as far off as eager attention's in float16."""

_inherited: dict[str, Any] = {}


def sdpa_settings(tokens: int) -> dict[str, Record]:
    """SDPA scores each query on the keys of every request in the step, so small steps come first.

    cuDNN builds a kernel for each shape, so it runs only under graphs, which pad the shapes.
    """

    def step_of(requests: int, *, graphs: bool) -> Record:
        sizes = {"max_requests_per_batch": requests, "max_batch_tokens": tokens + 64}
        padding = {"use_cuda_graph": True, "kv_padding_interval_size": requests * (tokens + 64)}
        return sizes | padding if graphs else sizes

    return {
        "4 requests a step": step_of(4, graphs=False),
        "4 requests a step, graphs": step_of(4, graphs=True),
        "defaults": {},
        "2 requests a step, graphs": step_of(2, graphs=True),
        "8 requests a step, graphs": step_of(8, graphs=True),
    }


def build(model_type: str, sizes: Record, layers: int, options: argparse.Namespace) -> Any:
    import_module("attn_backend.integrations.transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type,
        **sizes,
        num_hidden_layers=layers,
        max_position_embeddings=131072,
        eos_token_id=None,
    )
    # These experts never wait for the host, so they can be captured.
    experts = {"experts_implementation": "batched_mm"} if model_type == "gpt_oss" else {}
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=OURS, dtype=torch.float16, **experts
        )
    return model.eval()


def draw_prompts(options: argparse.Namespace, vocabulary: int, seed: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    shape = (options.requests, options.tokens)
    return torch.randint(vocabulary, shape, generator=generator).tolist()


@contextmanager
def managing(model: Any, options: argparse.Namespace, **settings: Any) -> Iterator[Any]:
    from transformers.generation.continuous_batching.utils import WorkloadHints

    pages = options.requests * -(-(options.tokens + options.new_tokens + 1) // PAGE_SIZE)
    sizes = {
        "num_blocks": pages * 4 // 3 + 1,  # The scheduler admits no prompt to a nearly full cache.
        "auto_switch_to_flash": False,
    }
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(
            max_new_tokens=options.new_tokens, do_sample=False, eos_token_id=-1
        ),
        transformers.ContinuousBatchingConfig(**sizes | settings),
        WorkloadHints(options.tokens, options.new_tokens, options.requests),  # as generate_batch's
    )
    manager.start()
    try:
        yield manager
    finally:
        manager.stop(hard_stop=True)
        manager.destroy()


def generate(manager: Any, prompts: list[list[int]], limit_s: float) -> tuple[list[Any], float]:
    """The outputs, and their seconds. The requests all arrive between two steps."""
    with manager.pause():
        manager.add_requests(prompts)
    started, outputs = time.perf_counter(), []
    while len(outputs) < len(prompts):
        output = manager.get_result(timeout=max(started + limit_s - time.perf_counter(), 0))
        if output is None:
            if error := manager.background_thread_status.fatal_error:
                raise RuntimeError(error)
            raise TimeoutError(f"{len(outputs)} requests were done after {limit_s:.1f} s")
        if output.error:
            raise RuntimeError(output.error)
        outputs.append(output)
    return outputs, time.perf_counter() - started


@torch.no_grad()
def log_probabilities(model: Any, output: Any) -> torch.Tensor:
    """Of the tokens that `output` holds, with its request alone in one forward pass."""
    count = len(output.generated_tokens)
    ids = torch.tensor(output.prompt_ids + output.generated_tokens, device=model.device)
    logits = model(ids[None, :-1], use_cache=False, logits_to_keep=count).logits[0].float()
    return logits.log_softmax(-1).gather(1, ids[-count:, None])[:, 0].cpu()


def _inherit(card_is_free: Any) -> None:
    """An event reaches a process only as that starts."""
    _inherited["card_is_free"] = card_is_free


def check(family: str, model_type: str, options: argparse.Namespace) -> Record:
    """It forces `family` for the whole process, and leaves the card alone until it is free."""
    os.environ[KERNEL_VARIABLE] = family
    torch.set_num_threads(1)
    record: Record = {"family": family, "model": model_type}
    try:
        model = build(model_type, CHECKED[model_type], 2, options)
        for layer in model.model.layers if model_type == "gpt_oss" else ():
            torch.nn.init.normal_(layer.self_attn.sinks, mean=5.0)
        prompts = draw_prompts(options, SMALL["vocab_size"], seed=0)
        # Every other prompt is shorter, and starts as the first does.
        for n in range(1, len(prompts), 2):
            length = max(options.tokens * n // len(prompts) - 3, 2)
            prompts[n] = prompts[0][: length // 2] + prompts[n][length // 2 : length]
        with managing(model, options, return_logprobs=True) as manager:
            generate(manager, [prompts[0][:2]], COMPILE_LIMIT_S)
            _inherited["card_is_free"].wait()
            outputs, _ = generate(manager, prompts, COMPILE_LIMIT_S)
            record["graphs"] = all(manager.continuous_batching_config.cuda_graph_booleans)

        model.set_attn_implementation("eager")
        exact_model = copy.deepcopy(model).float()
        exact, rounded = (
            torch.cat([log_probabilities(each, output) for output in outputs])
            for each in (exact_model, model)
        )
        ours = torch.tensor([output.logprobs for output in outputs]).flatten()
        error, eager_error = ((x - exact).abs().max().item() for x in (ours, rounded))
        record |= {"error": error, "eager_error": eager_error}
        if not error <= ERROR_FACTOR * eager_error:
            record["failure"] = f"off by {error:.3g}, where eager attention is by {eager_error:.3g}"
    except Exception as failure:
        record["failure"] = describe_failure(failure)
    return record


def run_once(manager: Any, options: argparse.Namespace, seed: int, limit_s: float) -> float:
    """Each seed has its own prompts, so that no run finds a prefix in the cache."""
    prompts = draw_prompts(options, manager.model.config.vocab_size, seed)
    return generate(manager, prompts, limit_s)[1]


def modes(manager: Any) -> Record:
    config = manager.continuous_batching_config
    return {"graphs": any(config.cuda_graph_booleans), "async": config.use_async_batching}


def time_sdpa(
    model: Any, options: argparse.Namespace, settings: Record, limit_s: float, deadline: float
) -> Record:
    """A run that passes `limit_s` bounds its time. One that meets `deadline` says nothing."""
    skipped = {"skipped": "over --budget"}
    if time.monotonic() > deadline:
        return skipped
    graphs = settings.get("use_cuda_graph", False)
    torch.backends.cuda.enable_cudnn_sdp(graphs)
    model.set_attn_implementation("sdpa")
    try:
        with managing(model, options, **settings) as manager:
            try:
                # Not timed: graphs need the whole workload to capture, and the rest one request.
                prompts = draw_prompts(options, model.config.vocab_size, 1)
                generate(manager, prompts if graphs else prompts[:1], deadline - time.monotonic())
                seconds = run_once(manager, options, 2, min(limit_s, deadline - time.monotonic()))
            except TimeoutError:
                return skipped if time.monotonic() >= deadline else {"over_seconds": limit_s}
            return {"seconds": seconds} | modes(manager)
    except Exception as failure:
        return {"failure": describe_failure(failure)}


def time_ours(model: Any, options: argparse.Namespace, settle: Callable[[], object]) -> Record:
    """A first run compiles and captures. Then `settle` returns once the card is ours alone."""
    model.set_attn_implementation(OURS)
    try:
        with managing(model, options) as manager:
            run_once(manager, options, 0, COMPILE_LIMIT_S)
            settle()
            # Steps alternate between two sets of graphs, so the second run may capture too.
            times = [run_once(manager, options, seed, options.run_limit) for seed in (1, 2)]
            return {"seconds": min(times), "all_seconds": times} | modes(manager)
    except Exception as failure:
        return {"failure": describe_failure(failure)}


def sdpa_best(runs: Sequence[Record]) -> float | None:
    """A run that was cut short counts as if it had ended then."""
    sdpa = (run for run in runs if run["attention"] != OURS)
    times = (run.get("seconds", run.get("over_seconds")) for run in sdpa)
    return min(filter(None, times), default=None)


def speedup(runs: Sequence[Record]) -> float | None:
    ours = next(run for run in runs if run["attention"] == OURS)
    return quotient(sdpa_best(runs), ours.get("seconds"))


def report(results: Record, table: Table = plain_table) -> str:
    times = [("Attention", "Settings", "Seconds", "")]
    for run in results["runs"]:
        note = figure(run.get("over_seconds"), "over {:.3f} s") or run.get("skipped", "")
        seconds = figure(run.get("seconds"), "{:.3f}")
        times.append((run["attention"], run["settings"], seconds, run.get("failure", note)))
    errors = [("Family", "Model", "Worst error", "Eager float16's", "")]
    for row in results["checks"]:
        figures = (figure(row.get(key), "{:.4f}") for key in ("error", "eager_error"))
        errors.append((row["family"], row["model"], *figures, row.get("failure", "right")))
    verdict = f"{figure(results['speedup'], RATIO) or 'No'} speedup; the target is {TARGET}x."
    return "\n\n".join([table(times), table(errors), verdict])


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.continuous_batching",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--requests", type=int, default=32, help="all sent at once")
    add("--tokens", type=int, default=4096, help="in each prompt")
    add("--new-tokens", type=int, default=32, help="in each answer")
    add("--layers", type=int, default=4, help="of the timed model")
    add("--small", action="store_true", help="time the small Llama")
    add("--device", default="cuda", help="for every model")
    add("--families", nargs="*", choices=FAMILIES, default=["hopper", "volta", "pascal"])
    add("--run-limit", type=float, default=8.0, help="seconds before a timed run is cut short")
    add("--budget", type=float, default=22.0, help="seconds for SDPA, if one setting has a time")
    add_result_options(parser, "continuous_batching.json")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> int:
    started, options = time.monotonic(), parse(arguments)
    shape = {key: vars(options)[key] for key in ("requests", "tokens", "new_tokens", "layers")}
    runs: list[Record] = []
    results = {"suite": "batching", **provenance(options.commit), "workload": shape, "runs": runs}
    results["versions"]["transformers"] = transformers.__version__

    # The checks compile while SDPA is timed, and use the card between its runs and ours.
    cases = list(product(options.families, CHECKED))
    workers = max(min(len(cases), (os.cpu_count() or 1) // 2), 1)
    card_is_free = multiprocessing.get_context("spawn").Event()
    with ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _inherit, (card_is_free,)
    ) as pool:
        checks = [pool.submit(check, *case, options) for case in cases]
        try:
            model = build("llama", SMALL if options.small else LLAMA_8B, options.layers, options)
            is_gpu = model.device.type == "cuda"
            results["card"] = torch.cuda.get_device_name(model.device) if is_gpu else "CPU"
            for name, settings in sdpa_settings(options.tokens).items():
                # Once a setting is behind the best so far, the rest of its run tells nothing.
                best = sdpa_best(runs)
                deadline = started + (options.budget if best else COMPILE_LIMIT_S)
                run = time_sdpa(model, options, settings, best or options.run_limit, deadline)
                runs.append({"attention": "sdpa", "settings": name} | run)
                save(results, options.out)
        finally:
            card_is_free.set()
        run = time_ours(model, options, partial(wait, checks))
        runs.append({"attention": OURS, "settings": "defaults"} | run)
        results["checks"] = [each.result() for each in checks]
        results |= {"speedup": speedup(runs), "seconds": time.monotonic() - started}
        save(results, options.out)
        print(report(results), flush=True)
    failed = any("failure" in each for each in [*results["checks"], runs[-1]])
    return int(failed or results["speedup"] is None)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
