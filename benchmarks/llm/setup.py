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

from benchmarks.results import Record

if TYPE_CHECKING:
    from vllm import LLM

OURS, FA3, NO_ATTENTION = "attn_backend", "flash_attn", "none"
CACHES = {"bf16": "auto", "fp8": "fp8"}
MODELS: dict[str, Record] = {
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 24,
        "num_local_experts": 32,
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

SETTINGS: Record = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 33000,
    "max_num_seqs": 64,
    "enable_prefix_caching": False,
    # vLLM's torch.compile step fails on torch 2.11.
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    # Every workload fits in this, and the processes that wait for their turn keep some room.
    "gpu_memory_utilization": 0.85,
}


@dataclass(frozen=True)
class Setup:
    model: str
    cache: str
    backend: str
    config: Record = field(default_factory=dict)
    """Overrides of the model's config."""
    settings: Record = field(default_factory=dict)
    """Overrides of SETTINGS."""

    @property
    def labels(self) -> Record:
        return {"model": self.model, "cache": self.cache, "backend": self.backend}


def add_setup_options(parser: argparse.ArgumentParser, backends: list[str]) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=ORDINARY_MODELS)
    add("--caches", nargs="+", choices=CACHES, default=[*CACHES])
    add("--backends", nargs="+", type=str.lower, default=backends, help="vLLM's names, or 'none'")
    add("--config", type=json.loads, default={}, metavar="JSON", help="overrides of the config")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="arguments for vllm.LLM")


def setups_from(options: argparse.Namespace) -> list[Setup]:
    """Backends vary fastest, so that rivals run next to each other in time.

    The backend that does nothing never touches the cache, so one cache dtype is enough for it.
    """
    return [
        Setup(model, cache, backend, options.config, options.settings)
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

    config = AutoConfig.for_model(**{"dtype": "bfloat16"} | MODELS[setup.model] | setup.config)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return LLM(
            folder,
            attention_backend="custom" if setup.backend == NO_ATTENTION else setup.backend,
            kv_cache_dtype=CACHES[setup.cache],
            **SETTINGS | setup.settings,
        )
