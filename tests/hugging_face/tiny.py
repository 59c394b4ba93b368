"""Shrink any of transformers' architectures to a seeded model that runs in milliseconds."""

import copy
import inspect

import torch
import transformers

VOCABULARY = 128
MAX_PARAMETERS = 30_000_000

# Each size, and the names that configs have for it.
_SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size encoder_vocab_size "
    "vocab_size_per_layer_input entity_vocab_size unpadded_vocab_size text_vocab_size",
    64: "hidden_size d_model n_embd emb_dim embed_dim dim embedding_size embedding_dim "
    "word_embed_proj_dim input_embedding_size output_embedding_size pooler_hidden_size lru_width "
    "attention_hidden_size cross_attention_hidden_size d_latents out_hidden_size",
    32: "intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_intermediate_size dim_ff "
    "shared_expert_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "dense_intermediate_size moe_shared_expert_intermediate_size feed_forward_size "
    "expert_intermediate_size q_lora_rank o_lora_rank mlp_dim projection_dim",
    16: "head_dim d_kv d_head dim_head kv_channels kv_lora_rank v_head_dim index_head_dim "
    "global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "hidden_size_per_layer_input mamba_d_state ssm_state_size state_size mamba_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    6: "sliding_window attention_chunk_size attention_window_size local_attention "
    "sliding_window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "swa_num_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "num_hidden_layers n_layer n_layers num_layers",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k moe_top_k "
    "encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configs leave these unset, and their models do not work them out.
_NEEDED = (
    "vocab_size",
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
)
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

# What the rules below get wrong, by `model_type`.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": "auto"}
_BLT_PART = {"hidden_size_global": 64, "intermediate_size": 32}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
EXCEPTIONS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "num_hidden_layers": 4},
    "blt_local_decoder": _BLT_PART,
    "blt_local_encoder": _BLT_PART,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 4, "per_layer_config": {}},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(default, **changes):
    """`default`'s class, with small sizes and every kind of layer that it has."""
    kind = type(default)
    given = {**vars(default)}
    fields = set(getattr(kind, "__dataclass_fields__", ())) | set(
        inspect.signature(kind.__init__).parameters
    )
    depth = next((given[name] for name in _DEPTHS if type(given.get(name)) is int), None)
    values = {}
    for name, value in given.items():
        if name not in fields:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = tiny_config(value)
        elif name in SIZES and (value > 0 if type(value) is int else name in _NEEDED):
            values[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            values[name] = min(value, VOCABULARY - 1)
        elif isinstance(value, list | tuple) and len(value) == depth and depth > 4:
            kinds = [item for number, item in enumerate(value) if item not in value[:number]]
            values[name] = [SIZES[name]] * 4 if name in SIZES else (kinds * 4)[:4]
    if "kv_lora_rank" in given:  # Latent attention has a key for each query head.
        values["num_key_value_heads"] = 4
        values.pop("head_dim", None)
    if "pad_token_id" in fields:
        values["pad_token_id"] = 0
    return kind(**values | EXCEPTIONS.get(kind.model_type, {}) | changes)


def config_of(model_type, **changes):
    """An assistant and a music decoder have no default config that builds them."""
    if model_type in ("musicgen", "musicgen_melody"):
        default = transformers.CONFIG_MAPPING[model_type].sub_configs["decoder"]()
        return tiny_config(default, **changes)
    if model_type.endswith("_assistant"):
        changes |= {
            "backbone_hidden_size": 64,
            "text_config": config_of(
                model_type.replace("_assistant", "_text"),
                hidden_size_per_layer_input=0,
                vocab_size_per_layer_input=0,
                num_kv_shared_layers=4,
                sliding_window=9,  # Longer than any padding, so that the new token sees a key.
            ),
        }
        return transformers.CONFIG_MAPPING[model_type](**changes)
    return tiny_config(transformers.CONFIG_MAPPING[model_type](), **changes)


def tiny_model(model_class, config, implementation):
    """The same weights for any implementation, and large enough for a wrong key to show."""

    if not isinstance(config, model_class.config_class):  # The text part of a composite
        config = config.get_text_config()

    def build():
        return model_class._from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        )

    with torch.device("meta"):
        size = sum(weight.numel() for weight in build().parameters())
    assert size <= MAX_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model
