"""Which backend each layer of a built model runs on, since a model may ignore the flag."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from attn_backend.integrations.vllm import NAME
from attn_backend.integrations.vllm.support import logger


def attention_layers(config: Any) -> dict[str, Any]:
    """This rank's, by name. State-space layers have backends too, but no attention."""
    return {
        name: layer
        for name, layer in config.compilation_config.static_forward_context.items()
        if hasattr(layer, "get_attn_backend") and not layer.get_attn_backend().is_ssm()
    }


def layer_backends(executor: Any) -> dict[str, str]:
    """Over all ranks, since a pipeline stage holds only its own layers."""
    ranks = executor.collective_rpc(_backends_of_worker)
    return {name: backend for rank in ranks for name, backend in rank.items()}


def backends_of_rank(config: Any) -> dict[str, str]:
    layers = attention_layers(config)
    return {name: layer.get_attn_backend().get_name() for name, layer in layers.items()}


def warn_if_ignored(config: Any, backends: Mapping[str, str]) -> None:
    """`backends` are by layer. Beside ours, one that the user named is no surprise."""
    if NAME not in backends.values():
        logger.warning(
            "attn_backend serves none of this model's layers, so selecting it changes nothing: %s.",
            "they ignore --attention-backend" if backends else "it has no attention",
        )
        return
    attention, speculation = config.attention_config, config.speculative_config
    named = [attention.backend, *attention.backend_per_kind.values()]
    named.append(speculation and speculation.attention_backend)
    expected = {NAME, *(backend.name for backend in named if backend)}
    others = defaultdict(list)
    for layer, backend in backends.items():
        if backend not in expected:
            others[backend].append(layer)
    if others:
        logger.warning(
            "attn_backend serves only %d of this model's %d attention layers. The others ignore "
            "--attention-backend, and vLLM runs %s.",
            list(backends.values()).count(NAME),
            len(backends),
            "; ".join(f"{len(names)} on {on}, such as {names[0]}" for on, names in others.items()),
        )


def _backends_of_worker(worker: Any) -> dict[str, str]:
    return backends_of_rank(worker.vllm_config)
