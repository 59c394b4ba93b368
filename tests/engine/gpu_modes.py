"""The ways in which vLLM runs a model on a GPU, and what the GPU tests' engines share."""

from dataclasses import replace

LAUNCH = "gpu"
JOB_SECONDS = 480
SHARING = {"kv_cache_memory_bytes": 2**29, "gpu_memory_utilization": 0.05}
"""A cache of a fixed size lets engines share the card."""

# One build of each kernel. By default Inductor builds and times several, and their combinations.
_QUICK_INDUCTOR = {"combo_kernels": False, "triton.autotune_pointwise": False}


def compiled(job, prefill_tokens=(8, 32, 96), **compilation):
    """vLLM's default: `torch.compile`, with full graphs for decodes and piecewise for the rest.

    There are few captured sizes, so most steps are padded.
    """
    compilation |= {
        "prefill_cudagraph_capture_token_sizes": list(prefill_tokens),
        "decode_cudagraph_capture_request_sizes": [2, job.settings["max_num_seqs"]],
        "inductor_compile_config": _QUICK_INDUCTOR,
    }
    settings = job.settings | {"compilation_config": compilation}
    settings.pop("enforce_eager", None)
    return replace(job, settings=settings, compiled=True)


def uncompiled(job, cudagraph_mode):
    """`job`, which was `compiled`, with the same captured sizes and no `torch.compile`."""
    compilation = job.settings["compilation_config"] | {"mode": 0, "cudagraph_mode": cudagraph_mode}
    return replace(job, settings=job.settings | {"compilation_config": compilation}, compiled=False)


def breakable(job):
    """Piecewise graphs without `torch.compile`, which is vLLM's default for some models."""
    environment = job.environment | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    return replace(uncompiled(job, "FULL_AND_PIECEWISE"), environment=environment)
