"""Give vLLM's DeepSeek-V3.2 and GLM-5 our indexer, so that they need neither DeepGEMM nor nvcc.

`--attention-backend` does not reach the indexer, and the model calls it by name. So those names are
replaced, in workers that selected us. Each replacement passes another engine's layers straight on.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32 import attention
from vllm.platforms import current_platform

from attn_backend.integrations.vllm.sparse import portable
from attn_backend.integrations.vllm.sparse.backend import IndexerBackend
from attn_backend.integrations.vllm.sparse.layer import SparseLayer
from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.cuda.indexer import MOST_SCORES

_PACKAGE = "vllm.models.deepseek_v32.nvidia"
_GPU_MODELS = {
    "DeepseekV32ForCausalLM": f"{_PACKAGE}.model:DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": f"{_PACKAGE}.model:DeepseekV32ForCausalLM",
    "DeepseekV32MTPModel": f"{_PACKAGE}.mtp:DeepseekV32MTP",
}


class _KeyCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> Any:
        return IndexerBackend


@cache
def install(selects_us: Callable[[Any], bool]) -> None:
    def key_cache(**arguments: Any) -> Any:
        ours = selects_us(get_current_vllm_config())
        return (_KeyCache if ours else DeepseekV32IndexerCache)(**arguments)

    attention.DeepseekV32Indexer.indexer_cache_cls = staticmethod(key_cache)
    attention.SparseAttnIndexer = partial(_new_operator, attention.SparseAttnIndexer)
    attention.sparse_attn_indexer = partial(_pick, attention.sparse_attn_indexer)
    for name in ("fused_norm_rope", "fused_q"):
        setattr(
            attention, name, partial(_prepare, getattr(attention, name), getattr(portable, name))
        )
    if current_platform.is_cpu():  # vLLM would take its generic model, which uses none of these.
        for architecture, model in _GPU_MODELS.items():
            ModelRegistry.register_model(architecture, model)


def _new_operator(theirs: Any, key_cache: Any, *arguments: Any) -> Any:
    """The model only reads two settings from it, to pass on to its indexer."""
    if isinstance(key_cache, _KeyCache):
        return SimpleNamespace(topk_backend=None, logits_dtype=torch.float32)
    return theirs(key_cache, *arguments)


def _our_layer() -> Any:
    """Any of the running model's sparse layers, if they are ours."""
    layers = get_forward_context().no_compile_layers.values()
    impl = next(layer.impl for layer in layers if isinstance(layer, attention.DeepseekV32Attention))
    return impl if isinstance(impl, SparseLayer) else None


def _prepare(
    theirs: Any, ours: Any, positions: torch.Tensor, *arguments: Any, **keywords: Any
) -> Any:
    """The model's kernels convert to e4m3 by an instruction, and on sm_100 pack their scales."""
    layer, card = _our_layer(), describe(positions.device)
    converts = layer is None or (
        isinstance(layer.family, CudaFamily)
        and layer.family.target(card).isa >= 89
        and card.capability[0] != 10
        and positions.is_cuda
    )
    # Attention reads the cache's scale at every step, so a graph must not assume that it is 1.
    if layer is not None and keywords.get("skip_scale"):
        keywords["skip_scale"] = False
    return (theirs if converts else ours)(positions, *arguments, **keywords)


def _pick(theirs: Any, *arguments: Any, **keywords: Any) -> None:
    if (layer := _our_layer()) is None:
        theirs(*arguments, **keywords)
        return
    _, name, keys, q, _, _, weights, *_, positions = arguments
    steps = get_forward_context().attn_metadata
    if steps is None:  # vLLM is measuring memory.
        weights.new_empty(MOST_SCORES)
        return
    tokens = steps[name].tokens
    count = len(tokens.lengths)
    layer.indexer.pick(q[:count], weights[:count], keys, tokens, positions[:count])
