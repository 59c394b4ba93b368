"""Give vLLM the later names that the plugin reads, with the values that they would have on 0.19.1.

Each is new to that release, so none changes what vLLM itself does.
"""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from attn_backend.integrations.vllm.v0_19.model_state import ModelState

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Backports = Mapping[str, Mapping[str, object]]
"""By `module` or `module:Class`, its new members."""


def _add_backend(backends: Any, name: str, class_path: str) -> Any:
    """This release's enum has only the one slot `CUSTOM` to spare."""
    member = object.__new__(backends)
    member._name_, member._value_ = name, class_path
    setattr(backends, name, member)  # An enum refuses this once it lists the name.
    backends._member_names_.append(name)
    backends._member_map_[name] = backends._value2member_map_[class_path] = member
    return member


def _max_decode_query_len(config: VllmConfig) -> int:
    speculation = config.speculative_config
    extra_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
    return int(1 + config.num_speculative_tokens + extra_slots)


def _is_ssm(backend: Any) -> bool:
    states = resolve_name("vllm.v1.attention.backends.registry:MambaAttentionBackendEnum")
    return ".".join(backend.full_cls_name()) in {each.value for each in states}


def _model_state(runner: Any) -> ModelState:
    if "model_state" not in vars(runner):
        vars(runner)["model_state"] = ModelState(runner)
    return vars(runner)["model_state"]


class _AbsentLayer:
    """A kind of layer that no model has yet."""


FOR_EVERY_ENGINE: Backports = {
    "vllm.config:AttentionConfig": {"backend_per_kind": {}},
    # This release has a fixed list of cache formats, and so refuses ours by name.
    "vllm.config.cache": {"register_kv_cache_dtype": lambda name: lambda kind: kind},
    "vllm.v1.attention.backends.registry:AttentionBackendEnum": {
        "register": classmethod(_add_backend)
    },
    # The core hashes every request itself, so there are no hashes to clear.
    "vllm.v1.engine:EngineCoreRequest": {"block_hashes": property(fset=lambda *_: None)},
}

FOR_OUR_LAYERS: Backports = {
    "vllm.config:AttentionConfig": {"use_non_causal": False},
    "vllm.config:CacheConfig": {"enable_extensible_kv_cache": False},
    "vllm.config:CompilationConfig": {"use_breakable_cudagraph": False},
    "vllm.config:ModelConfig": {"is_diffusion": False},
    "vllm.config:SpeculativeConfig": {
        "attention_backend": None,
        "enable_adaptive_verification": False,
    },
    "vllm.model_executor.layers.attention": {"PrefillPrefixLMAttention": _AbsentLayer},
    "vllm.model_executor.layers.attention_layer_base:AttentionLayerBase": {
        "is_draft_layer": False  # `drafters` sets it on a drafter's.
    },
    "vllm.v1.attention.backend": {"max_decode_query_len": _max_decode_query_len},
    "vllm.v1.attention.backend:AttentionBackend": {"is_ssm": classmethod(_is_ssm)},
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": {"model_state": property(_model_state)},
    # Dual-batch overlap is refused.
    "vllm.v1.worker.ubatch_utils": {"get_num_ubatches": lambda parallel_config: 1},
}


def apply(backports: Backports) -> None:
    for path, members in backports.items():
        for name, value in members.items():
            setattr(resolve_name(path), name, value)
