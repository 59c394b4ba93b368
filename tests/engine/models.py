"""Small seeded models with sharp attention, and what transformers makes of a text."""

import json
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from attn_backend import new_cache, reference, write_cache
from tests.engine import dflash, media
from tests.engine.configs import HIDDEN, MODELS
from tests.engine.jobs import FP8_SCALES, Request

__all__ = ["HIDDEN", "SEEDED", "load", "reference_logprobs", "reference_states", "save_seeded"]

SEEDED = (*MODELS, dflash.NAME)
HEAD_GAINS = (1.0, 0.3)
"""For each KV head of a checkpoint with scales per head, what multiplies `FP8_SCALES`."""
_QUERY_OR_KEY = ("q_proj", "k_proj", "self.query", "self.key", "query_key_value", "Wqkv")
_PLAIN = Request((), 0)


def _transformers():
    """Imported late, so that the engines' own imports are under way meanwhile."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def _seed(name, parameter, config):
    """Unit gain everywhere, but attention logits with a spread of 2 to 3, and sinks among them."""
    if name.endswith("sinks"):
        parameter.normal_(6.0, 2.0)
    elif name.endswith("bias"):
        parameter.normal_(0.0, 0.05)
    elif name.endswith("embed_tokens.weight") and not config.tie_word_embeddings:
        parameter.normal_()
    elif name.endswith("q_norm.weight") and config.model_type == "gemma4_text":
        parameter.fill_(2 * len(parameter) ** -0.5)  # Its softmax scale is 1.
    elif name.endswith("q_norm.weight") and config.model_type in ("qwen3", "qwen3_moe"):
        parameter.fill_(2.5)
    elif parameter.dim() > 1:
        # gpt-oss's YaRN already multiplies queries and keys by 1.35.
        sharpness = 1.2 if config.model_type == "gpt_oss" else 1.6
        gain = sharpness if any(part in name for part in _QUERY_OR_KEY) else 1.0
        parameter.normal_(0.0, gain * parameter.shape[1] ** -0.5)


def save_seeded(name, folder):
    """Write the checkpoint in bfloat16, so that every precision starts from the same weights."""
    if name == dflash.NAME:
        return dflash.save(folder)
    class_name, settings = MODELS[name]
    model_class = getattr(_transformers(), class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    torch.manual_seed(int(name.endswith("reseeded")))
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            _seed(parameter_name, parameter, model.config)
    model.to(torch.bfloat16).save_pretrained(folder)
    media.save_processor(model.config.model_type, folder)
    if name == "short-llama":
        media.save_chat_tokenizer(folder)
    if name.endswith("head-scales"):
        _edit_weights(folder, lambda weights: weights | _head_scales(model.config))
    if name.endswith("-fp8"):
        _edit_weights(folder, _in_fp8)
    if name.endswith("-mtp"):
        _edit_weights(folder, lambda weights: weights | _mtp_layer(weights, model.config))
    if model.config.model_type == "gemma3":
        _edit_weights(folder, _as_published)


def _edit_weights(folder, edit):
    from safetensors.torch import load_file, save_file

    path = Path(folder) / "model.safetensors"
    save_file(edit(load_file(path)), path, metadata={"format": "pt"})


def _mtp_layer(weights, config):
    """The first layer again, on the next token's embedding. Its drafts are poor, but not random."""
    layer, size = f"model.layers.{config.num_hidden_layers}.", config.hidden_size
    own = {
        name.removeprefix("model.layers.0."): weight
        for name, weight in weights.items()
        if name.startswith("model.layers.0.")
    }
    own |= {f"{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.eye(size, 2 * size)
    own["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    own["shared_head.head.weight"] = weights["lm_head.weight"]
    return {layer + name: weight.bfloat16().clone() for name, weight in own.items()}


def _as_published(weights):
    """vLLM knows Gemma 3's vision tower only by the names in Google's checkpoints."""
    return {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight
        for name, weight in weights.items()
    }


def _in_fp8(weights):
    """Each projection in e4m3, with a static scale for its input. Only vLLM reads these."""
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 256).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = torch.tensor(1 / 256)
        weights[name.replace("weight", "input_scale")] = torch.tensor(0.03)
    return weights


def _head_scales(config):
    """As llm-compressor writes them. Only vLLM reads them, given `scenarios.HEAD_SCALES`."""
    gains = torch.tensor(HEAD_GAINS)[:, None, None]
    for_queries = gains.repeat_interleave(config.num_attention_heads // len(gains), dim=0)
    return {
        f"model.layers.{layer}.self_attn.{name[1:]}": scale * per_head
        for layer in range(config.num_hidden_layers)
        for (name, scale), per_head in zip(
            FP8_SCALES.items(), (for_queries, gains, gains), strict=True
        )
    }


@cache
def load(path, rope=None):
    """`rope` is a YaRN factor and its base length."""
    transformers = _transformers()
    config = transformers.AutoConfig.from_pretrained(path)
    if rope:
        factor, base_length = rope
        config.max_position_embeddings = int(factor * base_length)
        config.rope_parameters |= {
            "rope_type": "yarn",
            "factor": float(factor),
            "original_max_position_embeddings": base_length,
        }
    model_class = transformers.AutoModelForCausalLM
    if Path(path).name in MODELS:
        (name,) = json.loads((Path(path) / "config.json").read_text())["architectures"]
        model_class = getattr(transformers, name)
    return model_class.from_pretrained(
        path,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )


def _rounding_to_fp8(model, which):
    modelling = sys.modules[type(model).__module__]
    eager = modelling.eager_attention_forward
    gains = torch.tensor(HEAD_GAINS if model.name_or_path.endswith("head-scales") else [1.0])

    def rounded(name, tensor):
        if name not in which:
            return tensor
        by_head = gains.repeat_interleave(tensor.shape[1] // len(gains))[:, None, None]
        scale = FP8_SCALES[f"_{name}_scale"] * by_head
        return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend(module, query, key, value, *args, **kwargs):
        return eager(module, *map(rounded, "qkv", (query, key, value)), *args, **kwargs)

    return mock.patch.object(modelling, "eager_attention_forward", attend)


def _storing_as(model, name, layers):
    """Round k and v as the cache `name` does, in `layers` or else in all."""
    modelling = sys.modules[type(model).__module__]
    eager = modelling.eager_attention_forward

    def attend(module, query, key, value, *args, **kwargs):
        if layers is None or module.layer_idx in layers:
            key, value = _stored(name, key[0].transpose(0, 1), value[0].transpose(0, 1))
            key, value = (x.transpose(0, 1)[None].float() for x in (key, value))
        return eager(module, query, key, value, *args, **kwargs)

    return mock.patch.object(modelling, "eager_attention_forward", attend)


def _stored(name, key, value):
    if name == "fp8_e5m2":
        scales = FP8_SCALES["_k_scale"], FP8_SCALES["_v_scale"]
        return [
            (x / scale).to(torch.float8_e5m2).float() * scale
            for x, scale in zip((key, value), scales, strict=True)
        ]
    tokens, heads, size = key.shape
    caches = new_cache(name, pages=1, page_size=tokens, kv_heads=heads, head_size=size)
    write_cache(key, value, *caches, torch.arange(tokens), kv_format=name, kernel="torch")
    return [x[0] for x in reference.decode(*caches, name)]


@contextmanager
def _rounding_the_indexer(model):
    """As vLLM does: to e4m3, with a power of two for each row's scale."""
    if not hasattr(model.config, "index_topk"):
        yield
        return

    def rounded(rows):
        scale = (rows.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.matmul and args[0].shape[-2:] == shape:
                args = rounded(args[0]), rounded(args[1].mT).mT
            if function is torch.Tensor.topk:  # An earlier key wins a tie.
                order = args[0].argsort(descending=True, stable=True)[..., : args[1]]
                return torch.return_types.topk((args[0].gather(-1, order), order))
            return function(*args, **(kwargs or {}))

    def forward(*args, **kwargs):
        with Rounding():
            return unrounded(*args, **kwargs)

    shape = model.config.index_n_heads, model.config.index_head_dim
    indexer = type(model.model.layers[0].self_attn.indexer)
    unrounded = indexer.forward
    with mock.patch.object(indexer, "forward", forward):
        yield


@contextmanager
def _scaled(model, factor):
    """Image and sound encoders are not the backend's layers, so they keep their scale."""
    with ExitStack() as stack:
        if model.config.model_type == "modernbert":  # Its layers keep no scale of their own.
            modelling = sys.modules[type(model).__module__]
            eager = modelling.eager_attention_forward

            def attend(*args, scaling, **kwargs):
                return eager(*args, scaling=scaling * (factor or 1), **kwargs)

            stack.enter_context(mock.patch.object(modelling, "eager_attention_forward", attend))
        for name, module in model.named_modules():
            if "vision_tower" in name or name.startswith("model.encoder"):
                continue
            for attribute in vars(module).keys() & {"scaling", "inv_norm_factor"}:
                value = getattr(module, attribute) * (factor or 1)
                stack.enter_context(mock.patch.object(module, attribute, value))
        yield


@cache
def reference_logprobs(path, prompt, tokens, fp8="", request=_PLAIN):
    """[len(tokens), vocabulary]: float32 eager attention's prediction for each of `tokens`.

    `fp8` says which of "qkv" to round to FP8, or is the arguments of `_storing_as`. `request` gives
    the factors and the media.
    """
    model = load(path, request.rope) if request.rope else load(path)
    token_ids = torch.tensor([prompt + tokens[:-1]])
    inputs = media.model_inputs(path, request, token_ids)
    if model.config.model_type == "hrm_text":  # Its prompt is bidirectional.
        inputs["token_type_ids"] = (torch.arange(token_ids.shape[1]) < len(prompt)).long()[None]
    if isinstance(fp8, tuple):
        rounding = _storing_as(model, *fp8)
    else:
        rounding = _rounding_to_fp8(model, fp8) if fp8 else nullcontext()
    with torch.no_grad(), rounding, _rounding_the_indexer(model), _scaled(model, request.factor):
        logits = model(**inputs, use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(dim=-1)


@cache
def reference_states(path, request):
    """[len(prompt), hidden]: an encoder's output."""
    model = load(path)
    with torch.no_grad(), _scaled(model, request.factor):
        return model(torch.tensor([request.prompt])).last_hidden_state[0]
