"""Which models can take a YaRN factor for each request, and the lengths that they then reach."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from vllm.logger import init_logger

from attn_backend.serving.yarn import FACTORS_KEY, Yarn

ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
"""In these, positions reach nothing but RoPE, and every layer rotates the whole of each head.

Another use of positions would be given table rows. And transformers applies the temperature only to
what it rotates, while a softmax scale applies to everything.
"""

logger = init_logger("vllm.attn_backend")


def refusal(cause: str) -> ValueError:
    return ValueError(
        f"attn_backend cannot serve {FACTORS_KEY}, since {cause}; "
        f"change that, or drop {FACTORS_KEY} from --additional-config."
    )


def yarn_of(model: Any, options: Mapping[str, Any]) -> Yarn:
    """`model` is a `ModelConfig`, and `options` the engine's `additional_config`."""
    if cause := _obstacle(model):
        raise refusal(cause)
    return Yarn.from_options(options, model.hf_text_config.max_position_embeddings)


def _rope_type(model: Any) -> str | None:
    return (getattr(model.hf_text_config, "rope_parameters", None) or {}).get("rope_type")


def _obstacle(model: Any) -> str | None:
    text = model.hf_text_config
    if (rope_type := _rope_type(model)) not in (None, "default"):
        return f"this model already scales its RoPE, with {rope_type}"
    if (architecture := next(iter(model.architectures), None)) not in ARCHITECTURES:
        return f"{architecture} is not one of {', '.join(ARCHITECTURES)}"
    if getattr(text, "llama_4_scaling", None):
        return "this model scales its queries by their positions"
    if text.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "this model rotates only a part of each head"
    if model.runner_type != "generate":
        return f"the runner is {model.runner_type}, and only generation takes a factor"
    return None


def lengthened_model(create: Callable[[Any], Any], arguments: Any) -> Any:
    """The `ModelConfig` of these `EngineArgs`. vLLM would refuse a length beyond the model's."""
    asked, native_arguments = arguments.max_model_len, copy(arguments)
    native_arguments.max_model_len = None
    model = create(native_arguments)
    yarn = yarn_of(model, arguments.additional_config)
    if model.max_model_len < model.hf_text_config.max_position_embeddings:
        raise refusal(f"other settings hold this model to {model.max_model_len} tokens")
    if asked is not None and not (asked == -1 or 0 < asked <= yarn.longest):
        raise refusal(f"max_model_len is {asked}, and they reach 1 to {yarn.longest} tokens")
    model.original_max_model_len = asked  # With -1, vLLM later fits the length to the cache.
    model.max_model_len = yarn.longest if asked in (None, -1) else asked
    logger.info(
        "attn_backend sets max model len to %d. %s",
        model.max_model_len,
        yarn.within(model.max_model_len).choices,
    )
    return model


def lengthen_drafter(speculation: Any) -> None:
    """Let a drafter follow the target to its length. vLLM would cut the server's to the drafter's.

    A drafter keeps its own RoPE, so it guesses worse there, but the target verifies each token.
    vLLM itself lengthens those that read the target's hidden states.
    """
    length, draft = speculation.target_model_config.max_model_len, speculation.draft_model_config
    if (speculation.speculator_config.max_model_len or length) >= length:
        return
    if speculation.max_model_len is not None or _rope_type(draft) != "default":
        raise refusal(f"the drafter {draft.model} does not reach the server's {length} tokens")
    draft.hf_text_config.max_position_embeddings = draft.max_model_len = length
