"""Small seeded models whose heads suit every family, and their prompts."""

import torch
import transformers

import attn_backend.integrations.transformers  # noqa: F401

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.2,  # Sharp attention, so that a wrong key shows.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "gpt_oss": lambda: transformers.GptOssConfig(
        **SIZES, sliding_window=8, num_local_experts=2, num_experts_per_tok=2
    ),
    "gemma2": lambda: transformers.Gemma2Config(
        **SIZES, sliding_window=8, attn_logit_softcapping=2.0
    ),
    "gpt2": lambda: transformers.GPT2Config(
        **SIZES, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0
    ),
}


def build(name, device="cpu"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        CONFIGS[name](), attn_implementation="eager", experts_implementation="eager"
    )
    for number, layer in enumerate(getattr(model.base_model, "layers", ())):
        layer.self_attn.scaling = 0.07 * (number + 1)
        if name == "gpt_oss":
            torch.nn.init.normal_(layer.self_attn.sinks, mean=2.0)
    return model.to(device).eval()


def prompts(padding, device="cpu"):
    ids = torch.randint(1, 97, (3, 13), generator=torch.Generator().manual_seed(1))
    lengths = torch.tensor([13, 13, 13] if padding == "none" else [13, 6, 10])
    mask = (torch.arange(13) < lengths[:, None]).long()
    mask = mask.flip(1) if padding == "left" else mask
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


@torch.no_grad()
def assert_as_eager(model, run):
    model.set_attn_implementation("eager")
    expected = run()
    model.set_attn_implementation("attn_backend")
    assert model.config._attn_implementation == "attn_backend"
    torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-3)


def generated(model, inputs, **options):
    result = model.generate(
        **inputs,
        max_new_tokens=7,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, result.logits
