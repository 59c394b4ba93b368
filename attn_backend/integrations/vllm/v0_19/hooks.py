"""The usual hooks on vLLM 0.19.1, less YaRN for each request."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from attn_backend.integrations.vllm import hooks
from attn_backend.integrations.vllm.v0_19 import backports
from attn_backend.integrations.vllm.versions import ON_VOLTA_RELEASE
from attn_backend.serving.yarn import FACTORS_KEY, is_configured


@cache
def install() -> None:
    backports.apply(backports.FOR_EVERY_ENGINE)
    hooks.install()
    configure = EngineArgs.create_model_config

    @wraps(configure)
    def refusing_yarn(arguments: Any) -> Any:
        if is_configured(arguments.additional_config):
            raise ValueError(
                f"attn_backend cannot serve {FACTORS_KEY} {ON_VOLTA_RELEASE}; drop it from "
                "--additional-config, and give the whole model its YaRN with --hf-overrides."
            )
        return configure(arguments)

    EngineArgs.create_model_config = refusing_yarn
