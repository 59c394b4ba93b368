"""Refuse, as it loads, a model that our attention cannot serve.

transformers lets any model take a registered name, and has no hook for a backend to object. So
three methods of `PreTrainedModel` are wrapped. They do nothing more unless our name is asked for.
"""

from __future__ import annotations

import inspect
import logging
import traceback
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from attn_backend.integrations.transformers import inspection
from attn_backend.integrations.transformers.forward import (
    BYSTANDERS,
    UNSUPPORTED,
    attention_forward,
)

NAME = "attn_backend"
_KEYWORDS = {*inspect.signature(attention_forward).parameters, *BYSTANDERS, *UNSUPPORTED}
_log = logging.getLogger(__name__)


def check_models_as_they_load() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    finish = PreTrainedModel.post_init
    switch = PreTrainedModel.set_attn_implementation

    @wraps(choose)
    def checked_choose(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        """Runs before the model builds its layers, which would fail with a `KeyError`."""
        chosen = choose(model, *args, **kwargs)
        model_class: type = type(model)
        if chosen == NAME and (kind := inspection.picks_class_by_name(model_class, NAME)):
            raise _refusal(model, f"{kind.__name__} picks its attention from classes of its own")
        return chosen

    @wraps(finish)
    def checked_finish(model: PreTrainedModel) -> None:
        if any(config._attn_implementation == NAME for config in _configs(model)):
            _check(model, is_whole=not _is_being_built_into_another(model))
        finish(model)

    @wraps(switch)
    def checked_switch(
        model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not _asks_for_us(attn_implementation):
            return switch(model, attn_implementation, *args, **kwargs)
        before = [(config, config._attn_implementation) for config in _configs(model)]
        try:
            switch(model, attn_implementation, *args, **kwargs)
            _check(model, is_whole=True)
        except ValueError:
            for config, implementation in before:
                config._attn_implementation_internal = implementation
            raise

    PreTrainedModel.get_correct_attn_implementation = checked_choose
    PreTrainedModel.post_init = checked_finish
    PreTrainedModel.set_attn_implementation = checked_switch


def _check(model: PreTrainedModel, *, is_whole: bool) -> None:
    """A part of a model may keep its own attention, as long as some other part uses ours."""
    kinds: dict[tuple[type, str], None] = dict.fromkeys(
        (type(module), config._attn_implementation)
        for module, config in _modules(model, model.config)
    )
    ours = [kind for kind, implementation in kinds if implementation == NAME]
    callers = [kind for kind in ours if inspection.calls_interface(kind)]
    for kind in callers:
        for call in inspection.interface_calls(kind):
            if unknown := ", ".join(sorted(call.keywords - _KEYWORDS)):
                raise _refusal(model, f"{kind.__name__} passes {unknown} to its attention")
            if call.computes_mask:
                raise _refusal(model, f"{kind.__name__} computes a mask or a bias of its own")
    if not is_whole:
        return

    if not callers:
        if not ours and any(inspection.calls_interface(kind) for kind, _ in kinds):
            raise ValueError(
                f"transformers did not switch {type(model).__name__} to {NAME}; "
                f'load it with attn_implementation="{NAME}"'
            )
        raise _refusal(model, "none of its layers calls transformers' attention interface")
    if own := sorted(kind.__name__ for kind in ours if _has_own_attention(kind)):
        _log.warning(
            "%s: %s computes attention in its own code, and runs as in eager attention",
            type(model).__name__,
            ", ".join(own),
        )


def _has_own_attention(kind: type) -> bool:
    is_named_so = "Attention" in kind.__name__ or "Attn" in kind.__name__
    return is_named_so and inspection.has_softmax(kind) and not inspection.calls_interface(kind)


def _refusal(model: PreTrainedModel, cause: str) -> ValueError:
    return ValueError(
        f'{NAME} cannot run {type(model).__name__}: {cause}; use attn_implementation="eager", or '
        f'name only the other parts of a composite model, as in {{"text_config": "{NAME}"}}'
    )


def _asks_for_us(request: object) -> bool:
    if isinstance(request, dict):
        return any(map(_asks_for_us, request.values()))
    return request == NAME


def _modules(
    module: torch.nn.Module, config: PreTrainedConfig
) -> Iterator[tuple[torch.nn.Module, PreTrainedConfig]]:
    """Each module with its config, or that of the nearest module above it."""
    own = vars(module).get("config")
    config = own if isinstance(own, PreTrainedConfig) else config
    yield module, config
    for child in module.children():
        yield from _modules(child, config)


def _configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    configs = list({id(config): config for _, config in _modules(model, model.config)}.values())
    for config in configs:
        configs += filter(None, (getattr(config, key, None) for key in config.sub_configs))
    return configs


def _is_being_built_into_another(model: PreTrainedModel) -> bool:
    """A part does not know its parent, but the parent's `__init__` is still on the stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__")
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)
