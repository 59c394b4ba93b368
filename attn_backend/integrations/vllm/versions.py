"""Which releases of vLLM are served, how they differ, and what the plugin needs of a new one.

0.34 and 0.35 differ in nothing that the plugin uses. 0.19.1 lacks much, which the package `v0_19`
makes up for or refuses. Importing this module imports no vLLM.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from importlib import import_module, metadata
from pkgutil import resolve_name
from typing import Any

SERIES = ((0, 34), (0, 35))
"""Served with all of their patch releases."""
VOLTA_RELEASE = "0.19.1"
"""The last whose wheel has code for sm_70."""
ON_VOLTA_RELEASE = f"on vLLM {VOLTA_RELEASE}"
OPT_IN = "ATTN_BACKEND_UNTESTED_VLLM"

_SPEECH = "vllm.entrypoints.openai.speech_to_text.protocol"
_MODULES_OF_VOLTA_RELEASE = {
    "vllm.entrypoints.serve.exception_handling.error_response": "vllm.entrypoints.utils",
    "vllm.entrypoints.speech_to_text.transcription.protocol": _SPEECH,
    "vllm.entrypoints.speech_to_text.translation.protocol": _SPEECH,
}
"""By the name that each has today."""

Hooks = Mapping[str, tuple[str, ...]]
"""By `module` or `module:Class`, its members that we wrap, override or read. A function lists the
leading parameters, after `self` or `cls`, whose order we rely on."""

WRAPPED: Hooks = {
    "vllm.config:VllmConfig": ("attention_config", "additional_config"),
    "vllm.engine.arg_utils:EngineArgs": (
        "additional_config",
        "create_model_config",
        "create_speculative_config",
    ),
    "vllm.config.cache": ("register_kv_cache_dtype(name)",),
    "vllm.v1.kv_cache_interface:KVQuantMode": ("CUSTOM",),
    "vllm.v1.worker.worker_base:WorkerBase": ("vllm_config",),
    "vllm.config:AttentionConfig": ("backend", "backend_per_kind"),
    "vllm.v1.engine.input_processor:InputProcessor": (
        "vllm_config",
        "process_inputs(request_id, prompt, params)",
    ),
    "vllm.v1.engine.core:EngineCore": (
        "vllm_config",
        "_initialize_kv_caches(vllm_config)",
        "preprocess_add_request(request)",
        "collective_rpc(method)",
    ),
}
"""What `hooks.install` touches in every process, whatever its backend. It is always checked."""

_REQUEST = ("vllm_xargs", "to_sampling_params")
_SEARCH = (*_REQUEST, "to_beam_search_params")
_TEXT = ("build_tok_params",)
RELIED_ON: Hooks = {
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": _REQUEST + _TEXT,
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": _SEARCH + _TEXT,
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": _SEARCH + _TEXT,
    "vllm.entrypoints.speech_to_text.transcription.protocol:TranscriptionRequest": _SEARCH,
    "vllm.entrypoints.speech_to_text.translation.protocol:TranslationRequest": _SEARCH,
    "vllm.entrypoints.serve": ("register_vllm_serve_api_routers(app)",),
    "vllm.entrypoints.serve.engine.serving:BaseServing": ("_extract_prompt_len(prompt)",),
    "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion": (
        "create_completion(request, raw_request)",
    ),
    "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens": (
        "serve_tokens(request)",
    ),
    "vllm.entrypoints.scale_out.token_in_token_out.protocol:GenerateRequest": (
        "is_sampling_param_provided(name)",
        "sampling_params",
        "token_ids",
    ),
    "vllm.renderers.params:TokenizeParams": (
        "__post_init__",
        "_text_len_check",
        "_token_len_check",
        "truncate_prompt_tokens",
    ),
    "vllm.v1.engine.input_processor:InputProcessor": ("_validate_prompt_len",),
    "vllm.config:SpeculativeConfig": ("draft_model_config", "speculator_config"),
    "vllm.model_executor.layers.rotary_embedding:RotaryEmbedding": (
        "__init__(head_size, rotary_dim, max_position_embeddings, base, is_neox_style, dtype)",
    ),
    "vllm.v1.engine:EngineCoreRequest": (
        "sampling_params",
        "pooling_params",
        "cache_salt",
        "block_hashes",
        "resumable",
    ),
    "vllm:SamplingParams": ("extra_args",),
    "vllm:PoolingParams": ("extra_kwargs",),
    "vllm.v1.worker.gpu.model_states.interface:ModelState": (
        "add_request(req_index, new_req_data)",
        "remove_request(req_id)",
        "prepare_attn(input_batch)",
        "prepare_inputs(input_batch, req_states)",
        "prepare_dummy_inputs(num_reqs, num_tokens)",
    ),
    "vllm.v1.worker.gpu.input_batch:InputBatch": (
        "positions",
        "query_start_loc",
        "query_start_loc_np",
        "req_ids",
    ),
    "vllm.v1.attention.backend:AttentionBackend": (
        "customize_spec(spec)",
        "forward_includes_kv_cache_update",
        "full_cls_name",
        "get_supported_kernel_block_sizes(kv_cache_spec)",
        "supported_kv_cache_layouts",
        "validate_configuration(head_size, dtype, kv_cache_dtype, block_size, use_mla)",
    ),
    "vllm.v1.kv_cache_interface:AttentionSpec": ("kv_quant_mode", "state_content_bytes"),
    "vllm.v1.kv_cache_layout:KVCacheLayout": ("LBHNC", "BLHNC", "BHLNC", "LHBNC"),
    "vllm.models.deepseek_v32.attention": (
        "SparseAttnIndexer",
        "sparse_attn_indexer",
        "fused_norm_rope",
        "fused_q",
    ),
    "vllm.models.deepseek_v32.attention:DeepseekV32Indexer": ("indexer_cache_cls",),
    "vllm.v1.attention.selector:AttentionSelectorConfig": (
        "attn_type",
        "has_sliding_window",
        "use_batch_invariant",
        "use_dcp",
        "use_mm_prefix",
        "use_non_causal",
    ),
    "vllm.v1.attention.backend:AttentionMetadataBuilder": (
        "__init__(kv_cache_spec, layer_names, vllm_config, device)",
        "build(common_prefix_len, common_attn_metadata)",
        "get_cudagraph_support(vllm_config, kv_cache_spec)",
        "get_varlen_cudagraph_max_query_len(vllm_config, kv_cache_spec)",
        "supports_draft_decode_metadata_update",
        "update_draft_decode_metadata(metadata)",
    ),
    "vllm.v1.attention.backend:CommonAttentionMetadata": (
        "block_table_tensor",
        "causal",
        "max_query_len",
        "mm_req_doc_ranges",
        "num_actual_tokens",
        "num_reqs",
        "query_start_loc",
        "query_start_loc_cpu",
        "seq_lens",
        "seq_lens_cpu_upper_bound",
        "slot_mapping",
    ),
    "vllm.v1.attention.backend:AttentionImpl": (
        "__init__(num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window,"
        " kv_cache_dtype, logits_soft_cap, attn_type, kv_sharing_target_layer_name)",
        "forward(layer, query, key, value, kv_cache, attn_metadata, output)",
        "fused_output_quant_supported(quant_key)",
        "supports_quant_query_input",
    ),
    "vllm.v1.attention.backend:MLAAttentionImpl": (
        "do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale)",
        "forward_mha(q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output)",
        "forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)",
    ),
    "vllm.model_executor.layers.attention:Attention": (
        "head_size_v",
        "is_draft_layer",
        "kv_sharing_target_layer_name",
        "layer_name",
        "mm_prefix_clamp_sliding_window",
        "use_mm_prefix",
    ),
}
"""What an engine on our backend needs besides. It is checked on an untested release."""

_BACKENDS = (
    "front",
    "mla.backend",
    "context_parallel.backend",
    "server",
    "yarn.model",
    "sparse.model",
)
"""Importing these of our modules checks each name that the plugin imports from vLLM."""


def installed() -> str:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:  # A fork, installed under a name of its own.
        return "of an unknown version"


def _release() -> tuple[int, ...] | None:
    """None for a nightly or a candidate. Its number says little of the code that it holds."""
    final = re.fullmatch(r"(\d+(?:\.\d+)+)(?:\.post\d+)?(?:\+.*)?", installed())
    return tuple(map(int, final[1].split("."))) if final else None


def is_volta_release() -> bool:
    return ".".join(map(str, _release() or ())) == VOLTA_RELEASE


def is_tested() -> bool:
    return (_release() or ())[:2] in SERIES or is_volta_release()


def resolve(path: str) -> Any:
    """What `module` or `module:name` stands for, wherever the installed release keeps it."""
    module, _, name = path.partition(":")
    if is_volta_release():
        module = _MODULES_OF_VOLTA_RELEASE.get(module, module)
    return resolve_name(f"{module}:{name}")


def mismatch() -> str | None:
    """Why the installed release may not have this backend; None if it may."""
    release = _release()
    newer = release is None or release[:2] > SERIES[-1]
    if is_tested() or (newer and os.environ.get(OPT_IN) == "1"):
        return None
    served = " and ".join(f"{major}.{minor}" for major, minor in SERIES)
    opt_in = f" To try this one all the same, set {OPT_IN}=1." if newer else ""
    return (
        f"attn_backend works with vLLM {served}, or {VOLTA_RELEASE} for Volta, and this is "
        f"{installed()}. {_fix()}{opt_in}"
    )


def incompatibility(*, selected: bool) -> str | None:
    """What the installed release lacks of `WRAPPED`, and of the rest if an engine `selected` us."""
    faults = list(_faults(WRAPPED))
    if selected:
        faults += _faults(RELIED_ON)
        faults += filter(None, (_import_fault(f"{__package__}.{name}") for name in _BACKENDS))
    if not faults:
        return None
    listed = "".join(f"\n- {fault}" for fault in dict.fromkeys(faults))
    return f"vLLM {installed()} has changed what attn_backend relies on:{listed}\n{_fix()}"


def _fix() -> str:
    major, minor = SERIES[-1]
    return f'Run `pip install "vllm=={major}.{minor}.*"`, or choose another attention backend.'


def _import_fault(module: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _faults(hooks: Hooks) -> Iterator[str]:
    for path, members in hooks.items():
        try:
            owner = resolve_name(path)
        except Exception as error:
            yield f"{path} cannot be imported ({error})"
            continue
        for member in members:
            name, _, listed = member.removesuffix(")").partition("(")
            expected = listed.split(", ") if listed else []
            if not _has_member(owner, name):
                yield f"{path}.{name} is gone"
            elif expected and (found := _parameters(owner, name))[: len(expected)] != expected:
                yield f"{path}.{name} takes ({', '.join(found)}), and not ({listed})"


def _has_member(owner: object, name: str) -> bool:
    """A field counts, and so does an attribute that a constructor names."""
    classes = getattr(owner, "__mro__", ())
    constructors = (inspect.unwrap(each.__init__) for each in classes)
    return (
        hasattr(owner, name)
        or any(name in inspect.get_annotations(each) for each in classes)
        or any(name in each.__code__.co_names for each in filter(inspect.isfunction, constructors))
    )


def _parameters(owner: object, name: str) -> list[str]:
    function = getattr(owner, name, None)
    names = inspect.signature(function).parameters if callable(function) else ()
    return [each for each in names if each != "self"]
