"""Every patch to transformers' continuous batching and to its server, which have no hook for us.

The import wraps only the manager's constructor. The rest is checked and patched when a model of
ours first starts a manager, and does nothing more for any other model.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from pkgutil import resolve_name
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from packaging.version import Version
from transformers.generation.continuous_batching import ContinuousBatchingManager

from attn_backend.integrations.transformers import batching
from attn_backend.integrations.transformers.loading import NAME
from attn_backend.integrations.transformers.paged import PagedLayers

_OLDEST = Version("5.25")
_NEWEST_TESTED = "5.27"
_PACKAGE = "transformers.generation.continuous_batching"
_MANAGER = f"{_PACKAGE}.continuous_api:ContinuousBatchingManager"
_CACHE = f"{_PACKAGE}.cache:PagedAttentionCache"
_LOADER = "transformers.cli.serving.model_manager:ModelLoader"

_layers: WeakKeyDictionary[Any, PagedLayers] = WeakKeyDictionary()  # by cache


def take_over_managers() -> None:
    start = ContinuousBatchingManager.__init__

    @wraps(start)
    def start_ours(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(model.config.get_text_config()):
            return start(manager, model, *args, **kwargs)
        patch_batching()
        call = inspect.signature(start).bind(manager, model, *args, **kwargs)
        given = call.arguments["continuous_batching_config"]
        call.arguments["continuous_batching_config"] = batching.prepare(model, given)
        start(*call.args, **call.kwargs)

    ContinuousBatchingManager.__init__ = start_ours


@cache
def patch_batching() -> None:
    """Patch every name, or else none."""
    version = Version(Version(transformers.__version__).base_version)
    if version < _OLDEST:
        raise ImportError(
            f"Continuous batching on {NAME} needs transformers {_OLDEST} or later, not "
            f'{transformers.__version__}; run pip install "transformers>={_OLDEST}"'
        )
    # Each with the parameters that we pass or read by name.
    patches: dict[str, tuple[Callable[..., Any], str]] = {
        f"{_MANAGER}.switch_to_cb_friendly_attn": (_keep_our_name, "model"),
        f"{_CACHE}.__init__": (_adopt_cache, "config continuous_batching_config"),
        f"{_CACHE}.extend_read_and_write_indices": (
            _list_pages,
            "request_id past_length query_length read_index write_index",
        ),
        f"{_CACHE}.update": (_update, "key_states value_states layer_idx kwargs"),
    }
    if version < Version("5.27"):
        table_check = "ensure_decode_fast_path_is_available"
        patches[f"{_PACKAGE}.cache:PagedAttentionMemoryHandler.__init__"] = (_no_masks, "config")
    else:  # It measures a step's memory, where earlier versions work it out.
        table_check = "ensure_block_table_is_available"
    patches[f"{_PACKAGE}.initialization:{table_check}"] = (_keep_table, "config cb_config")

    _find(f"{_MANAGER}.__init__", "model continuous_batching_config")
    originals = {path: _find(path, parameters) for path, (_, parameters) in patches.items()}
    for path, (patch, _) in patches.items():
        _replace(path, _wrapped(originals[path], patch))


def patch_loader(subclass: type) -> None:
    """The server builds its own `ModelLoader`, which takes attention from a fixed list."""
    _find(f"{_LOADER}.__init__", "attn_implementation")
    _find(f"{_LOADER}.load_model_and_processor", "model_id")
    _replace(_LOADER, subclass)


def _find(path: str, parameters: str) -> Any:
    try:
        function = resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _changed(f"has no {path}") from error
    if missing := set(parameters.split()) - set(inspect.signature(function).parameters):
        raise _changed(f"has no parameter {', '.join(sorted(missing))} in {path}")
    return function


def _changed(what: str) -> ImportError:
    return ImportError(
        f"transformers {transformers.__version__} {what}, which {NAME} patches for continuous "
        f'batching; run pip install "transformers=={_NEWEST_TESTED}.*"'
    )


def _replace(path: str, value: object) -> None:
    owner, _, name = path.replace(":", ".").rpartition(".")
    setattr(resolve_name(owner), name, value)


def _wrapped(original: Callable[..., Any], patch: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    return wrapper


def _is_ours(config: Any) -> bool:
    return bool(config._attn_implementation == NAME)


def _keep_our_name(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """The manager refuses a name that it does not know, or swaps it for FlashAttention's."""
    if not _is_ours(model.config.get_text_config()):
        original(manager, model, *args, **kwargs)


def _keep_table(original: Any, config: Any, cb_config: Any, *args: Any, **kwargs: Any) -> None:
    """Only FlashAttention gets a block table for its decodes. A model with a window gets none."""
    if _is_ours(config):
        kinds = resolve_name(f"{_PACKAGE}.cache:group_layers_by_attn_type")(config)
        if list(kinds) == ["full_attention"]:
            return
    original(config, cb_config, *args, **kwargs)


def _no_masks(original: Any, budget: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """The cache's memory would go to dense masks and to K and V repeated for each query head."""
    original(budget, config, *args, **kwargs)
    if _is_ours(config):
        budget.num_attention_masks = 0
        budget.kv_heads_at_peak = 2 * budget.num_key_value_heads


def _adopt_cache(
    original: Any,
    cache: Any,
    config: Any,
    continuous_batching_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(cache, config, continuous_batching_config, *args, **kwargs)
    if _is_ours(config):
        _layers[cache] = PagedLayers(cache, continuous_batching_config.max_requests_per_batch)


def _list_pages(original: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
    if cache in _layers:
        return _layers[cache].extend_indices(*args, **kwargs)
    original(cache, *args, **kwargs)


def _update(
    original: Any, cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any
) -> Any:
    if cache not in _layers:
        return original(cache, key_states, value_states, layer_idx, kwargs)
    gather = partial(original, cache)
    return _layers[cache].update(gather, key_states, value_states, layer_idx, kwargs)
