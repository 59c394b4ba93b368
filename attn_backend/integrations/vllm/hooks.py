"""Every wrap of vLLM's internals. No supported hook takes a request's factor to all of its ranks.

- The front end rejects a bad factor, while it can still answer with status 400.
- The engine core folds the factor into the cache salt. It sees every request, whoever made it.
- Each worker notes the factors, and shows a batch's to its metadata builders.

Under another backend the first two pass straight through, and the third is never applied.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cache, wraps
from importlib import import_module
from typing import Any

import numpy as np
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor

from attn_backend.integrations.vllm import NAME, scale_factor
from attn_backend.integrations.vllm.scale_factor import BatchFactors, batch_factors
from attn_backend.serving.scale_factor import salted

# The server's requests that have `vllm_xargs`.
_HTTP_REQUESTS = {
    "vllm.entrypoints.openai.responses.protocol": "ResponsesRequest",
    "vllm.entrypoints.openai.completion.protocol": "CompletionRequest",
    "vllm.entrypoints.openai.chat_completion.protocol": "ChatCompletionRequest",
    "vllm.entrypoints.speech_to_text.transcription.protocol": "TranscriptionRequest",
    "vllm.entrypoints.speech_to_text.translation.protocol": "TranslationRequest",
}

_obstacles: dict[str, str] = {}
"""By engine, why no factor can be served. A front end in the core's process reads it too."""


@cache
def install() -> None:
    _wrap(InputProcessor, "__init__", _start_front_end)
    _wrap(InputProcessor, "process_inputs", _check_input)
    _wrap(EngineCore, "_initialize_kv_caches", _start_workers)
    _wrap(EngineCore, "preprocess_add_request", _salt_request)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    inner = getattr(owner, name)

    @wraps(inner)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    setattr(owner, name, wrapped)


def _selects_us(config: Any) -> bool:
    attention = config.attention_config
    chosen = (attention.backend, *attention.backend_per_kind.values())
    return any(backend is not None and backend.name == NAME for backend in chosen)


def _admit(config: Any, params: Any, resumable: bool) -> float:
    factor = scale_factor.from_params(params)
    if factor != 1 and resumable:
        # A later part could change the factor, but not the salt of the pages that it fills.
        raise scale_factor.rejection("cannot be used with streamed input; send the whole prompt")
    if factor != 1 and (obstacle := _obstacles.get(config.instance_id)):
        raise scale_factor.rejection(f"cannot be used here, since {obstacle}; leave it out")
    return factor


def _start_front_end(inner: Any, processor: Any, *args: Any, **kwargs: Any) -> None:
    inner(processor, *args, **kwargs)
    if _selects_us(processor.vllm_config):
        _check_http_requests()


@cache
def _check_http_requests() -> None:
    """Check factors as the server parses a request.

    By `process_inputs`, a streamed response has sent status 200 and a beam search has lost the key.
    """

    def sample(inner: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        scale_factor.from_extras(request.vllm_xargs)
        return inner(request, *args, **kwargs)

    def search(inner: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if scale_factor.from_extras(request.vllm_xargs) != 1:
            raise scale_factor.rejection("cannot be used with beam search; leave one of them out")
        return inner(request, *args, **kwargs)

    for module, name in _HTTP_REQUESTS.items():
        request_class = getattr(import_module(module), name)
        _wrap(request_class, "to_sampling_params", sample)
        if hasattr(request_class, "to_beam_search_params"):
            _wrap(request_class, "to_beam_search_params", search)


def _check_input(
    inner: Any, processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    if _selects_us(processor.vllm_config):
        _admit(processor.vllm_config, params, kwargs.get("resumable", False))
    return inner(processor, request_id, prompt, params, *args, **kwargs)


def _start_workers(inner: Any, core: Any, vllm_config: Any) -> Any:
    cache_config = inner(core, vllm_config)
    if _selects_us(vllm_config):
        for obstacle in filter(None, core.collective_rpc(_carry_factors)):
            _obstacles[vllm_config.instance_id] = obstacle
    return cache_config


def _salt_request(inner: Any, core: Any, request: Any) -> Any:
    if _selects_us(core.vllm_config):
        params = request.sampling_params or request.pooling_params
        factor = _admit(core.vllm_config, params, request.resumable)
        salt = salted(request.cache_salt, factor)
        if salt != request.cache_salt:
            request = copy(request)
            request.cache_salt, request.block_hashes = salt, None  # Those were of the old salt.
    return inner(core, request)


def _carry_factors(worker: Any) -> str | None:
    """Runs on every rank. Returns why a factor could not reach all of this one's layers."""
    for name, layer in worker.vllm_config.compilation_config.static_forward_context.items():
        if hasattr(layer, "get_attn_backend") and not layer.is_draft_layer:
            backend = layer.get_attn_backend()
            if not backend.is_ssm() and backend.get_name() != NAME:
                return f"{name} runs on {backend.get_name()}"
    state = getattr(worker.model_runner, "model_state", None)
    if state is None:
        return f"{type(worker.model_runner).__name__} does not tell its layers of requests"
    # The model chooses this class, and each kind has a `prepare_attn` of its own.
    state.__class__ = _carrying_factors(type(state))
    return None


def _carrying_factors(model_state: Any) -> type:
    factors: dict[str, float] = {}  # By request, and only those that have one.

    class CarryingFactors(model_state):
        def add_request(self, req_index: int, new_req_data: Any) -> None:
            super().add_request(req_index, new_req_data)
            params = new_req_data.sampling_params or new_req_data.pooling_params
            if (factor := scale_factor.from_params(params)) != 1:
                factors[new_req_data.req_id] = factor

        def remove_request(self, req_id: str) -> None:
            super().remove_request(req_id)
            factors.pop(req_id, None)

        def prepare_attn(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
            if not factors or factors.keys().isdisjoint(input_batch.req_ids):
                return super().prepare_attn(input_batch, *args, **kwargs)
            rows = np.array([factors.get(name, 1) for name in input_batch.req_ids], np.float32)
            starts = input_batch.query_start_loc_np[: len(rows)]
            token = batch_factors.set(BatchFactors(rows, starts))
            try:
                return super().prepare_attn(input_batch, *args, **kwargs)
            finally:
                batch_factors.reset(token)

    return CarryingFactors
