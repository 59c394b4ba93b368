"""Every wrap of vLLM's internals. No supported hook takes a request's factors to all of its ranks.

- The engine's arguments get our cache format's name, and the length that `yarn_factors` reach.
- The front end rejects a bad factor while it can still answer with status 400, and settles "auto".
- The engine core folds the factors into the cache salt. It sees every request, whoever made it.
- Each worker notes the factors, and shows a batch's to its metadata builders and to its RoPE.
- A worker of a sparse model gets our indexer, and those of some other models our RoPE kernel.

Under another backend they pass straight through, or are never applied. They import the rest of the
plugin late, so that such an engine loads none of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from copy import copy
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor

from attn_backend.integrations.vllm import NAME, OWN_CACHE, scale_factor, versions
from attn_backend.integrations.vllm.scale_factor import BatchFactors, batch_factors
from attn_backend.serving.scale_factor import salted
from attn_backend.serving.yarn import Yarn, is_configured, temperature

_obstacles: dict[int, str] = {}
"""By the `id` of an engine's config, why no factor can be served. A front end in the core's process
reads it too. `instance_id` would not do: a core in a process of its own renews it after start-up.
"""


class _OwnCache:
    name = OWN_CACHE

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        return versions.resolve("vllm.v1.kv_cache_interface:KVQuantMode").CUSTOM


@cache
def install() -> None:
    versions.resolve("vllm.config.cache:register_kv_cache_dtype")(OWN_CACHE)(_OwnCache)
    _wrap(EngineArgs, "create_model_config", _configure_model)
    _wrap(EngineArgs, "create_speculative_config", _configure_drafter)
    _wrap(InputProcessor, "__init__", _start_front_end)
    _wrap(InputProcessor, "process_inputs", _check_input)
    _wrap(EngineCore, "_initialize_kv_caches", _start_workers)
    _wrap(EngineCore, "preprocess_add_request", _salt_request)
    _wrap(versions.resolve("vllm.v1.worker.worker_base:WorkerBase"), "__init__", _start_worker)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    inner = getattr(owner, name)

    @wraps(inner)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    setattr(owner, name, wrapped)


@cache
def _wrap_all(table: tuple[tuple[str, str, Callable[..., Any]], ...]) -> None:
    for owner, name, around in table:
        _wrap(versions.resolve(owner), name, around)


def _selects_us(config: Any) -> bool:
    attention = config.attention_config
    chosen = (attention.backend, *attention.backend_per_kind.values())
    return any(backend is not None and backend.name == NAME for backend in chosen)


def _configure_model(inner: Any, arguments: Any) -> Any:
    if not is_configured(arguments.additional_config):
        return inner(arguments)
    from attn_backend.integrations.vllm.yarn.settings import lengthened_model

    return lengthened_model(inner, arguments)


def _configure_drafter(inner: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    speculation = inner(arguments, *args, **kwargs)
    if speculation is not None and is_configured(arguments.additional_config):
        from attn_backend.integrations.vllm.yarn.settings import lengthen_drafter

        lengthen_drafter(speculation)
    return speculation


def _yarn(config: Any) -> Yarn | None:
    """As of now: vLLM may lower its length limit to fit the cache, after the engine starts."""
    if not is_configured(config.additional_config):
        return None
    from attn_backend.integrations.vllm.yarn.settings import refusal, yarn_of

    if not _selects_us(config):
        raise refusal("--attention-backend is not attn_backend")
    model = config.model_config
    return yarn_of(model, config.additional_config).within(model.max_model_len)


def _admit(config: Any, params: Any, resumable: bool) -> float:
    """The request's `softmax_scale_factor`, if each of its factors has a value that is served."""
    from attn_backend.integrations.vllm.yarn.requests import asked

    asked(_yarn(config), scale_factor.extras_of(params))
    factor = scale_factor.from_params(params)
    if factor != 1 and resumable:
        # A later part could change the factor, but not the salt of the pages that it fills.
        raise scale_factor.rejection("cannot be used with streamed input; send the whole prompt")
    if factor != 1 and (obstacle := _obstacles.get(id(config))):
        raise scale_factor.rejection(f"cannot be used here, since {obstacle}; leave it out")
    return factor


def _start_front_end(inner: Any, processor: Any, *args: Any, **kwargs: Any) -> None:
    inner(processor, *args, **kwargs)
    yarn = _yarn(processor.vllm_config)
    if _selects_us(processor.vllm_config):
        from attn_backend.integrations.vllm import server

        server.current_yarn = partial(_yarn, processor.vllm_config)
        _wrap_all(server.WRAPS)
        if yarn:
            _wrap_all(server.YARN_WRAPS)


def _check_input(
    inner: Any, processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    if _selects_us(processor.vllm_config):
        _admit(processor.vllm_config, params, kwargs.get("resumable", False))
    request = inner(processor, request_id, prompt, params, *args, **kwargs)
    if yarn := _yarn(processor.vllm_config):
        from attn_backend.integrations.vllm.yarn.requests import settled

        request.sampling_params = settled(yarn, request, params.max_tokens)
    return request


def _start_worker(inner: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
    inner(worker, *args, **kwargs)
    if _selects_us(worker.vllm_config) and not versions.is_volta_release():  # It refuses all MLA.
        prepare_model(worker.vllm_config)


def prepare_model(config: Any) -> None:
    """Before the model is built, refuse a misplaced option and give a sparse one our indexer."""
    from attn_backend.integrations.vllm.settings import FP8_QUERIES, switch

    if switch(config, FP8_QUERIES, False) and not config.model_config.use_mla:
        raise ValueError(f"{FP8_QUERIES} is for MLA, which this model does not use; drop it.")
    if hasattr(config.model_config.hf_text_config, "index_topk"):
        from attn_backend.integrations.vllm.sparse import model

        model.install(_selects_us)


def _start_workers(inner: Any, core: Any, vllm_config: Any) -> Any:
    """The model is loaded by now, and `inner` compiles it and captures its graphs."""
    if yarn := _yarn(vllm_config):
        from attn_backend.integrations.vllm.yarn import model, settings

        for obstacle in filter(None, core.collective_rpc(model.install, args=(yarn,))):
            raise settings.refusal(obstacle)
    if _selects_us(vllm_config) and not versions.is_volta_release():
        from attn_backend.integrations.vllm import rope

        core.collective_rpc(rope.install)
    cache_config = inner(core, vllm_config)
    if _selects_us(vllm_config):
        from attn_backend.integrations.vllm import coverage

        coverage.warn_if_ignored(vllm_config, coverage.layer_backends(core))
        for obstacle in filter(None, core.collective_rpc(_carry_factors)):
            if yarn:
                raise settings.refusal(obstacle)
            _obstacles[id(vllm_config)] = obstacle
            weakref.finalize(vllm_config, _obstacles.pop, id(vllm_config), None)
    return cache_config


def _salt_request(inner: Any, core: Any, request: Any) -> Any:
    if _selects_us(core.vllm_config):
        params = request.sampling_params or request.pooling_params
        factor, rope = _admit(core.vllm_config, params, request.resumable), ""
        if yarn := _yarn(core.vllm_config):
            from attn_backend.integrations.vllm.yarn.requests import settled

            request = copy(request)
            request.sampling_params = settled(yarn, request, params.max_tokens)
            rope = yarn.label(scale_factor.yarn_factor(request.sampling_params))
        salt = salted(request.cache_salt, factor, rope)
        if salt != request.cache_salt:
            request = copy(request)
            request.cache_salt, request.block_hashes = salt, None  # Those were of the old salt.
    return inner(core, request)


def _carry_factors(worker: Any) -> str | None:
    """Runs on every rank. Returns why a factor could not reach all of this one's layers."""
    from attn_backend.integrations.vllm.coverage import attention_layers

    for name, layer in attention_layers(worker.vllm_config).items():
        if not layer.is_draft_layer and (backend := layer.get_attn_backend().get_name()) != NAME:
            return f"{name} runs on {backend}"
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
            own, yarn = scale_factor.from_params(params), scale_factor.yarn_factor(params)
            if (factor := own * temperature(yarn)) != 1:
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
