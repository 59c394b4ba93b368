"""Which kernel family serves a layer inside an engine, and how the rest are refused."""

from __future__ import annotations

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.logger import init_logger

from attn_backend.kernels.cards import describe
from attn_backend.kernels.family import Family
from attn_backend.kernels.selection import select
from attn_backend.serving.families import missing_kernel, multiplies_in_fp8
from attn_backend.spec import Problem

WAY_OUT = "change that setting, or drop --attention-backend so that vLLM picks another backend"
PER_REQUEST_CAUSAL = "a causal flag per request, as diffusion models set"

logger = init_logger("vllm.attn_backend")  # vLLM prints only the loggers beneath its own.


def refusal(cause: str) -> ValueError:
    return ValueError(f"attn_backend cannot serve {cause}; {WAY_OUT}.")


def check_settings(config: VllmConfig) -> None:
    """Refuse the settings about which vLLM does not ask a backend."""
    graphs = config.compilation_config
    if config.model_config is not None and config.model_config.is_diffusion:
        raise refusal(PER_REQUEST_CAUSAL)
    # A breakable graph is captured over all of a step's tokens, but fast prefill replays it with
    # the metadata of only those that have logits. Another backend would not help.
    if (
        config.cache_config.kv_sharing_fast_prefill
        and graphs.use_breakable_cudagraph
        and graphs.cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE
    ):
        raise ValueError(
            "vLLM computes wrong logits with --kv-sharing-fast-prefill under breakable CUDA "
            "graphs; drop that flag, or set cudagraph_mode to FULL_DECODE_ONLY."
        )


def serving_family(problem: Problem, device: torch.device) -> Family:
    card = describe(device)
    if cause := missing_kernel(card, problem):
        raise refusal(f"this model on {card.name} ({cause})")
    return select(card, problem)


def gains_from_fp8(problem: Problem, device: torch.device) -> bool:
    return multiplies_in_fp8(describe(device), problem)


def log_family(problem: Problem, device: torch.device) -> None:
    logger.info_once(
        "attn_backend serves this model with its %s kernels on %s.",
        serving_family(problem, device).name,
        describe(device).name,
    )
    _warn_if_not_native(device)


def log_mla_families(decode: Problem, prefill: Problem, device: torch.device) -> None:
    logger.info_once(
        "attn_backend serves MLA with its %s kernels for decode and %s for prefill on %s.",
        serving_family(decode, device).name,
        serving_family(prefill, device).name,
        describe(device).name,
    )
    _warn_if_not_native(device)


def _warn_if_not_native(device: torch.device) -> None:
    """Only sm_100 and sm_103 have matrix instructions that vLLM's kernels use and ours do not."""
    card = describe(device)
    if card.vendor == "nvidia" and card.capability[0] == 10:
        logger.warning_once(
            "attn_backend has no native kernel for sm_%d%d, and vLLM's own backend is probably "
            "faster there. `attn-backend compare MODEL` measures both.",
            *card.capability,
        )
