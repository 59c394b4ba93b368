"""Start a vLLM engine, in this process, on random weights in a real model's shape."""

from __future__ import annotations

import argparse
import gc
import json
import os
import tempfile
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING

from benchmarks.caches import FORMATS, share_of_bf16
from benchmarks.results import Record

if TYPE_CHECKING:
    from vllm import LLM

OURS, FA3, NO_ATTENTION = "attn_backend", "flash_attn", "none"
CACHES = {name: "auto" if name == "bf16" else name for name in FORMATS}
MODELS: dict[str, Record] = {
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "llama-8b": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    },
    "deepseek-16b": {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "moe_intermediate_size": 1408,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 131072,
    },
}
"""What differs from transformers' default config of each type."""
ORDINARY_MODELS = ["gpt-oss-20b", "llama-8b"]
"""The others have MLA, which vLLM serves with backends of other names."""

WEIGHTS_GIB = {"gpt-oss-20b": 14.5, "llama-8b": 15, "deepseek-16b": 30}
TOKEN_BYTES = {"gpt-oss-20b": 24 * 2048, "llama-8b": 32 * 4096, "deepseek-16b": 27 * 1152}
"""Of a bf16 cache, in all layers."""
WORKING_GIB = 4  # an engine's CUDA context, activations and graphs
SPARE_TOKENS = 4096  # for partly filled pages

SETTINGS: Record = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 131072,
    "max_num_seqs": 256,
    # With the cache's size given, this is only how much must be free at the start.
    "gpu_memory_utilization": 0.05,
}
"""All else is vLLM's default: torch.compile, full and piecewise graphs, and prefix caching."""


@dataclass(frozen=True)
class Setup:
    model: str
    cache: str
    backend: str
    config: Record = field(default_factory=dict)
    """Overrides of the model's config."""
    settings: Record = field(default_factory=dict)
    """Overrides of SETTINGS."""
    cached_tokens: int = 0
    """The most that a workload leaves in the KV cache."""

    @property
    def arguments(self) -> Record:
        """For vllm.LLM. The cache is no larger than needed, so that other engines fit beside it."""
        settings = SETTINGS | self.settings
        tokens = max(self.cached_tokens, settings["max_model_len"]) + SPARE_TOKENS
        cache_bytes = int(tokens * TOKEN_BYTES[self.model] * share_of_bf16(self.cache))
        return {
            "attention_backend": "custom" if self.backend == NO_ATTENTION else self.backend,
            "kv_cache_dtype": CACHES[self.cache],
            "kv_cache_memory_bytes": cache_bytes,
        } | settings

    @property
    def gib(self) -> float:
        """About how much GPU memory the engine takes."""
        cache_gib = self.arguments["kv_cache_memory_bytes"] / 2**30
        return float(WEIGHTS_GIB[self.model] + WORKING_GIB + cache_gib)

    @property
    def labels(self) -> Record:
        return {"model": self.model, "cache": self.cache, "backend": self.backend}


def add_setup_options(
    parser: argparse.ArgumentParser, backends: list[str], caches: list[str]
) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=ORDINARY_MODELS)
    add("--caches", nargs="+", choices=CACHES, default=caches)
    add("--backends", nargs="+", type=str.lower, default=backends, help="vLLM's names, or 'none'")
    add("--config", type=json.loads, default={}, metavar="JSON", help="overrides of the config")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="arguments for vllm.LLM")


def setups_from(options: argparse.Namespace, cached_tokens: int = 0) -> list[Setup]:
    """Backends vary fastest, so that rivals run next to each other in time.

    The backend that does nothing never touches the cache, so one cache dtype is enough for it.
    """
    return [
        Setup(model, cache, backend, options.config, options.settings, cached_tokens)
        for model in options.models
        for cache in options.caches
        for backend in options.backends
        if backend != NO_ATTENTION or cache == options.caches[0]
    ]


def import_engine(setup: Setup) -> None:
    """The part of start-up that needs no GPU, and can go on while another engine runs."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import ModelRegistry
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from attn_backend.integrations.vllm import register

    for module in ("entrypoints.llm", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner"):
        import_module(f"vllm.{module}")
    register()  # A checkout that is not installed has no entry point to do it.
    register_backend(AttentionBackendEnum.CUSTOM, "benchmarks.llm.no_attention.Backend")
    # Given only a name, vLLM inspects the model in a subprocess that imports everything again.
    (architecture,) = MODELS[setup.model]["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    gc.freeze()  # Start-up collects garbage often, and a pass over these modules takes a second.


def start_engine(setup: Setup) -> LLM:
    """Call `import_engine` first."""
    from transformers import AutoConfig
    from vllm import LLM

    fields = {"dtype": "bfloat16"} | MODELS[setup.model] | setup.config
    if not fields.get("quantization_config"):
        fields.pop("quantization_config", None)
    config = AutoConfig.for_model(**fields)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return LLM(folder, **setup.arguments)


def describe_engine(llm: LLM) -> Record:
    """The card, and the mode that vLLM settled on."""
    import torch

    config = llm.llm_engine.vllm_config
    compilation, cache = config.compilation_config, config.cache_config
    mode = (
        f"torch.compile {'on' if compilation.mode else 'off'}, "
        f"CUDA graphs {compilation.cudagraph_mode.name}, "
        f"prefix caching {'on' if cache.enable_prefix_caching else 'off'}, "
        f"pages of {cache.block_size}"
    )
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"card": card, "mode": mode, "quantization": config.model_config.quantization}


def card_gib() -> float:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    return float(torch.cuda.get_device_properties(0).total_memory / 2**30)
