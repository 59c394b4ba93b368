"""The shapes of the seeded models. Each kind is here for what it asks of attention."""

from tests.engine.jobs import IMAGE_SIDE, IMAGE_TOKENS, VOCABULARY, WINDOW

HIDDEN = 256
CHUNK = 32
"""Of Llama 4's local attention."""
AUDIO_POSITIONS = 50
"""One second."""
NATIVE_LENGTH = 64
"""Of the models that YaRN lengthens."""

_BASE = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": HIDDEN}
_DEEP = _BASE | {"num_hidden_layers": 4, "num_key_value_heads": 8}
_SMALL = _BASE | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_ENCODER = _BASE | {"num_hidden_layers": 2, "num_attention_heads": 4}
_ALTERNATING = ["sliding_attention", "full_attention"]
_GEMMA = _SMALL | {"sliding_window": 48, "layer_types": _ALTERNATING}
_QWEN3 = _SMALL | {"head_dim": 96}
_SHORT = _SMALL | {"max_position_embeddings": NATIVE_LENGTH}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": HIDDEN}
_GPT_OSS = _DEEP | {
    "num_attention_heads": 64,
    "head_dim": 64,
    "sliding_window": WINDOW,
    # Every token visits every expert: a rounding error that flipped a route would drown the rest.
    "num_local_experts": 4,
    "num_experts_per_tok": 4,
}
_MIMO = _GEMMA | {
    "num_attention_heads": 8,
    "head_dim": 192,
    "v_head_dim": 128,
    "mlp_layer_types": ["dense"] * 2,
}
MIMO_FOR_VLLM = {
    "sliding_window_size": _MIMO["sliding_window"],
    "hybrid_layer_pattern": [1, 0],
    "moe_layer_freq": [0, 0],
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "add_swa_attention_sink_bias": True,
    "layernorm_epsilon": 1e-5,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
    "partial_rotary_factor": 0.334,
}
"""The same shape, under the names that vLLM reads."""
_GRANITE = _SMALL | {
    "num_key_value_heads": 1,
    "layer_types": ["full_attention"] * 2,
    "attention_multiplier": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_DEEPSEEK = _SMALL | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 40 * 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 40.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

TOP_K = 48
_SPARSE = _DEEPSEEK | {"index_topk": TOP_K, "index_n_heads": 16, "index_head_dim": 128}

# By name: a class of transformers, and its configuration.
MODELS = {
    "llama": (
        "LlamaForCausalLM",
        _DEEP | {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 4096},
    ),
    "gpt-oss": ("GptOssForCausalLM", _GPT_OSS),
    "gpt-oss-small": (
        "GptOssForCausalLM",
        _GPT_OSS | _GEMMA | {"num_attention_heads": 8},
    ),
    "granite-sinks": ("GraniteSWAForCausalLM", _GRANITE),
    "deepseek": ("DeepseekV3ForCausalLM", _DEEPSEEK),
    "deepseek-v2": ("DeepseekV2ForCausalLM", _DEEPSEEK),
    "deepseek-v32": ("DeepseekV32ForCausalLM", _SPARSE),
    "deepseek-v32-mtp": ("DeepseekV32ForCausalLM", _SPARSE | {"num_nextn_predict_layers": 1}),
    "glm-5": (
        "GlmMoeDsaForCausalLM",
        _SPARSE
        | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
        | {"index_topk_pattern": "FSF", "indexer_rope_interleave": True}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ),
    "qwen3": ("Qwen3ForCausalLM", _QWEN3),
    "qwen3-fp8": ("Qwen3ForCausalLM", _SMALL | {"head_dim": 128}),
    "qwen3-head-scales": ("Qwen3ForCausalLM", _SMALL | {"head_dim": 128}),
    "short-qwen3": ("Qwen3ForCausalLM", _QWEN3 | _SHORT),
    "short-qwen3-128": ("Qwen3ForCausalLM", _QWEN3 | _SHORT | {"head_dim": 128}),
    "short-qwen3-moe": ("Qwen3MoeForCausalLM", _SHORT | _EXPERTS),
    "short-qwen2": ("Qwen2ForCausalLM", _SHORT | {"rope_theta": 1e6}),
    "short-llama": ("LlamaForCausalLM", _SHORT),
    "short-mistral": ("MistralForCausalLM", _SHORT | {"sliding_window": 48}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _GEMMA | {"head_dim": 256, "query_pre_attn_scalar": 144, "attn_logit_softcapping": 4.0},
    ),
    "gemma3-images": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA | {"head_dim": 64, "query_pre_attn_scalar": 16},
            "vision_config": _ENCODER
            | {"num_hidden_layers": 1, "image_size": IMAGE_SIDE, "patch_size": 4},
            "mm_tokens_per_image": IMAGE_TOKENS,
            "boi_token_index": VOCABULARY - 3,
            "eoi_token_index": VOCABULARY - 2,
            "image_token_index": VOCABULARY - 1,
        },
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        _GEMMA
        | {
            "num_hidden_layers": 4,
            "layer_types": _ALTERNATING * 2,
            "num_kv_shared_layers": 2,
            "head_dim": 256,
            "global_head_dim": 512,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "bloom": (
        "BloomForCausalLM",
        {"vocab_size": VOCABULARY, "hidden_size": 6 * 80, "n_head": 6, "n_layer": 2},
    ),
    "llama4": (
        "Llama4ForCausalLM",
        _SMALL
        | {
            "head_dim": 64,
            "attention_chunk_size": CHUNK,
            "no_rope_layers": [1, 0],
            "intermediate_size_mlp": HIDDEN,
            "interleave_moe_layer_step": 2,
            "num_local_experts": 1,
        },
    ),
    "hrm": (
        "HrmTextForCausalLM",
        _ENCODER
        | {
            "num_hidden_layers": 1,
            "head_dim": 64,
            "H_cycles": 1,
            "L_cycles": 1,
            "embedding_scale": 1.0,
        },
    ),
    "mimo": ("MiMoV2FlashForCausalLM", _MIMO),
    "mimo-reseeded": ("MiMoV2FlashForCausalLM", _MIMO),
    "lfm2": (
        "Lfm2ForCausalLM",
        _SMALL
        | {
            "full_attn_idxs": [1],
            "conv_dim": HIDDEN,
            "block_dim": HIDDEN,
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "bert": ("BertModel", _ENCODER),
    "modernbert": (
        "ModernBertModel",
        _ENCODER
        | {"hidden_size": 4 * 34}  # Its rows are not on 16-byte boundaries.
        | {"local_attention": 32, "global_attn_every_n_layers": 2}
        | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            "vocab_size": VOCABULARY,
            "d_model": HIDDEN,
            "encoder_layers": 1,
            "decoder_layers": 2,
            "encoder_attention_heads": 4,
            "decoder_attention_heads": 4,
            "encoder_ffn_dim": HIDDEN,
            "decoder_ffn_dim": HIDDEN,
            "max_source_positions": AUDIO_POSITIONS,
            "max_target_positions": 512,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 1,
            "decoder_start_token_id": 2,
            "begin_suppress_tokens": None,
        },
    ),
}
