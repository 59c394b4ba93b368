"""Which kernel family serves a layer inside an engine, and how the rest are refused."""

from __future__ import annotations

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from attn_backend.kernels.cards import describe
from attn_backend.kernels.family import Family
from attn_backend.kernels.pytorch import TorchFamily
from attn_backend.kernels.selection import KERNEL_VARIABLE, select, support
from attn_backend.spec import Problem

WAY_OUT = "change that setting, or drop --attention-backend so that vLLM picks another backend"
PER_REQUEST_CAUSAL = "a causal flag per request, as diffusion models set"


def refusal(cause: str) -> ValueError:
    return ValueError(f"attn_backend cannot serve {cause}; {WAY_OUT}.")


def check_settings(config: VllmConfig) -> None:
    """Refuse those about which vLLM does not ask a backend."""
    graphs = config.compilation_config
    if config.model_config is not None and config.model_config.is_diffusion:
        raise refusal(PER_REQUEST_CAUSAL)
    if graphs.pass_config.fuse_attn_quant:
        raise refusal("fuse_attn_quant, which would quantise attention's output")
    # Such a graph is captured over all of a step's tokens, and replayed with the metadata of only
    # those that have logits. No backend would do better, so the way out differs.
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
    """The family for `problem`. On a GPU, `torch` will not do: it is slow and breaks graphs."""
    card = describe(device)
    verdict = support(card, problem)
    if verdict.family == TorchFamily.name and card.vendor != "cpu":
        cause = "; ".join(f"{name}: {why}" for name, why in verdict.refusals.items())
        raise refusal(f"this model on {card.name} ({cause or f'{KERNEL_VARIABLE}=torch'})")
    return select(card, problem)
