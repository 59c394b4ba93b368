"""Small seeded models with sharp attention, and what transformers makes of a text."""

import sys
from contextlib import nullcontext
from functools import cache
from unittest import mock

import torch

from tests.engine.jobs import FP8_SCALES, VOCABULARY, WINDOW

SEEDED = ("gpt-oss", "llama")
HIDDEN = 256


def _transformers():
    """Imported late, so that the engines' own imports are under way meanwhile."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def _config(name):
    transformers = _transformers()
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 4,
        "num_key_value_heads": 8,
    }
    if name == "llama":
        return transformers.LlamaConfig(num_attention_heads=32, head_dim=128, **shared)
    # Every token visits every expert: a rounding error that flipped a route would drown the rest.
    return transformers.GptOssConfig(
        num_attention_heads=64,
        head_dim=64,
        sliding_window=WINDOW,
        num_local_experts=4,
        num_experts_per_tok=4,
        **shared,
    )


def _seed(name, parameter, config):
    """Unit gain everywhere, but attention logits with a spread of 2 to 3, and sinks among them."""
    if name.endswith("sinks"):
        parameter.normal_(6.0, 2.0)
    elif name.endswith("bias"):
        parameter.normal_(0.0, 0.05)
    elif name.endswith("embed_tokens.weight"):
        parameter.normal_()
    elif parameter.dim() > 1:
        # gpt-oss's YaRN already multiplies queries and keys by 1.35.
        sharpness = 1.2 if config.model_type == "gpt_oss" else 1.6
        gain = sharpness if "q_proj" in name or "k_proj" in name else 1.0
        parameter.normal_(0.0, gain * parameter.shape[1] ** -0.5)


def save_seeded(name, folder):
    """Write the checkpoint in bfloat16, so that every precision starts from the same weights."""
    config = _config(name)
    model = _transformers().AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            _seed(parameter_name, parameter, config)
    model.to(torch.bfloat16).save_pretrained(folder)


@cache
def _load(path):
    return _transformers().AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def _rounding_to_fp8(model):
    modelling = sys.modules[type(model).__module__]
    eager = modelling.eager_attention_forward

    def attend(module, query, key, value, *args, **kwargs):
        rounded = [
            (tensor / scale).to(torch.float8_e4m3fn).float() * scale
            for tensor, scale in zip((query, key, value), FP8_SCALES.values(), strict=True)
        ]
        return eager(module, *rounded, *args, **kwargs)

    return mock.patch.object(modelling, "eager_attention_forward", attend)


@cache
def reference_logprobs(path, prompt, tokens, fp8=False):
    """[len(tokens), vocabulary]: float32 eager attention's prediction for each of `tokens`."""
    model = _load(path)
    with torch.no_grad(), _rounding_to_fp8(model) if fp8 else nullcontext():
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(dim=-1)
