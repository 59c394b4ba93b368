"""Run a job through `vllm.LLM`, in a process that is given over to it."""

import inspect
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

import torch
from vllm import LLM, PoolingParams, SamplingParams
from vllm.config import PoolerConfig
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from attn_backend.kernels.selection import FAMILIES
from tests.emulator import emulating
from tests.engine.jobs import FP8_SCALES, Completion, Outcome, WorkerReport
from tests.engine.media import engine_prompt

LOGPROBS = 16


def run(job, model_path):
    with emulating(job.emulated_card) if job.emulated_card else nullcontext():
        return _run(job, model_path)


def _run(job, model_path):
    # vLLM inspects a model's class in a subprocess, only to keep CUDA out of a parent that may
    # fork. None of ours forks from here on, and that subprocess would import vLLM all over again.
    registry._run_in_subprocess = lambda inspect_class: inspect_class()
    if job.dropped:
        withhold(job.dropped)
    if current_platform.is_cpu():
        # vLLM's Triton backend runs under the interpreter, if it gets an answer to this.
        torch.cuda.get_device_capability = lambda device: (9, 0)
    if job.imitated_card:
        _imitate(job.imitated_card)
    if job.imitated_fp8_products:
        FAMILIES["torch"].multiplies_in_fp8 = lambda card, problem: True
    seeded = Path(model_path).parent
    llm = LLM(
        str(seeded / job.starts_as) if job.starts_as else model_path,
        worker_extension_cls="tests.engine.probe.Probe",
        enable_trace_replay=any(request.forced for request in job.requests),
        **_settings(job, seeded),
    )
    if job.imitated_graphs:
        llm.collective_rpc("probe_imitate_graphs", args=(job.imitated_graphs,))
    if job.starts_as or job.sleep_level:
        _sleep_and_reload(llm, job, model_path)
    llm.collective_rpc("probe_start", args=(FP8_SCALES,))
    for probe in job.probes:
        llm.collective_rpc(probe)
    rejections = [_rejection(llm, request) for request in job.rejected]
    completions = [
        completion
        for _ in range(job.rounds)
        for _, wave in groupby(job.requests, key=lambda request: request.wave)
        for completion in _answer(llm, list(wave))
    ]
    workers = [_worker_report(**report) for report in llm.collective_rpc("probe_report")]
    if llm.llm_engine.vllm_config.parallel_config.world_size > 1:
        llm.llm_engine.engine_core.shutdown()
    return Outcome(completions, workers, rejections)


def _settings(job, seeded):
    """`seeded` is the folder of the seeded models."""
    settings = dict(job.settings)
    if "pooler_config" in settings:
        settings["pooler_config"] = PoolerConfig(**settings["pooler_config"])
    if job.drafter:
        settings["speculative_config"] |= {"model": str(seeded / job.drafter)}
    if "kv_transfer_config" in settings:
        storage = {"shared_storage_path": str(seeded / f"{job}-pages")}
        settings["kv_transfer_config"] |= {"kv_connector_extra_config": storage}
    return settings


def _sleep_and_reload(llm, job, model_path):
    _answer(llm, job.requests[:1])  # So that whatever a layer keeps from a step is stale.
    if job.sleep_level:
        llm.sleep(level=job.sleep_level)
        llm.wake_up(tags=["weights"])
    if job.starts_as:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": model_path})
    if job.sleep_level:
        llm.wake_up()
    llm.reset_prefix_cache()


def _rejection(llm, request):
    try:
        _answer(llm, [request])
    except VLLMValidationError as error:
        return str(error)
    return ""


def _imitate(card_name):
    """Selection sees that card, and the `triton` family runs in the interpreter."""
    import pytest

    from attn_backend import plan
    from attn_backend.integrations.vllm import support
    from attn_backend.kernels import selection
    from tests import triton_interpreter
    from tests.cards import CARDS

    patch, table = pytest.MonkeyPatch(), selection._TABLE
    triton_interpreter.install(patch, CARDS[card_name])
    patch.setattr(selection, "_TABLE", table)
    for module in (plan, support):
        patch.setattr(module, "describe", lambda device: CARDS[card_name])


def withhold(argument):
    from attn_backend.integrations.vllm.layer import Layer

    construct = Layer.__init__

    def construct_without(*args, **kwargs):
        arguments = inspect.signature(construct).bind(*args, **kwargs).arguments
        construct(**arguments | {argument: None})

    Layer.__init__ = construct_without


def _answer(llm, requests):
    answer = _generate if requests[0].length else _encode
    return list(answer(llm, requests, [engine_prompt(request) for request in requests]))


def _encode(llm, requests, prompts):
    pooling = [PoolingParams(use_activation=False, extra_kwargs=each.extras) for each in requests]
    for result in llm.encode(prompts, pooling, pooling_task="token_embed", use_tqdm=False):
        yield Completion(tuple(result.prompt_token_ids), (), states=result.outputs.data.tolist())


def _generate(llm, requests, prompts):
    sampling = [
        SamplingParams(
            temperature=0,
            max_tokens=request.length,
            ignore_eos=True,
            detokenize=False,
            logprobs=request.forced and LOGPROBS,
            trace_decode_token_ids=request.forced and list(request.forced),
            extra_args=request.extras,
        )
        for request in requests
    ]
    for result in llm.generate(prompts, sampling, use_tqdm=False):
        (output,) = result.outputs
        yield Completion(
            prompt=tuple(result.prompt_token_ids),
            tokens=tuple(output.token_ids),
            cached_tokens=result.num_cached_tokens,
            logprobs=tuple(
                {token: entry.logprob for token, entry in position.items()}
                for position in output.logprobs or ()
            ),
        )


def _worker_report(steps, **rest):
    return WorkerReport(steps={(mode, kind): count for mode, kind, count in steps}, **rest)
