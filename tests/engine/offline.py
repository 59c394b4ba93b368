"""Run a job through `vllm.LLM`, in a process that is given over to it."""

import inspect

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from tests.engine.jobs import FP8_SCALES, Completion, Outcome, WorkerReport

LOGPROBS = 16


def run(job, model_path):
    # vLLM inspects a model's class in a subprocess, only to keep CUDA out of a parent that may
    # fork. None of ours forks from here on, and that subprocess would import vLLM all over again.
    registry._run_in_subprocess = lambda inspect_class: inspect_class()
    if job.dropped:
        _withhold(job.dropped)
    if current_platform.is_cpu():
        # vLLM's Triton backend runs under the interpreter, if it gets an answer to this.
        torch.cuda.get_device_capability = lambda device: (9, 0)
    llm = LLM(
        model_path,
        worker_extension_cls="tests.engine.probe.Probe",
        enable_trace_replay=any(request.forced for request in job.requests),
        **job.settings,
    )
    if job.imitated_graphs:
        llm.collective_rpc("probe_imitate_graphs", args=(job.imitated_graphs,))
    llm.collective_rpc("probe_start", args=(FP8_SCALES,))
    completions = [completion for _ in range(job.rounds) for completion in _generate(llm, job)]
    workers = [_worker_report(**report) for report in llm.collective_rpc("probe_report")]
    if llm.llm_engine.vllm_config.parallel_config.world_size > 1:
        llm.llm_engine.engine_core.shutdown()
    return Outcome(completions, workers)


def _withhold(argument):
    from attn_backend.integrations.vllm.layer import Layer

    construct = Layer.__init__

    def construct_without(*args, **kwargs):
        arguments = inspect.signature(construct).bind(*args, **kwargs).arguments
        construct(**arguments | {argument: None})

    Layer.__init__ = construct_without


def _generate(llm, job):
    prompts = [
        prompt if isinstance(prompt, str) else {"prompt_token_ids": list(prompt)}
        for prompt in (request.prompt for request in job.requests)
    ]
    sampling = [
        SamplingParams(
            temperature=0,
            max_tokens=request.length,
            ignore_eos=True,
            detokenize=False,
            logprobs=request.forced and LOGPROBS,
            trace_decode_token_ids=request.forced and list(request.forced),
        )
        for request in job.requests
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
