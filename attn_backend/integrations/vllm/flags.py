"""Read the flags of `vllm serve`, for the commands that take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from attn_backend.integrations.vllm import NAME, register

AS_A_SERVER = UsageContext.OPENAI_API_SERVER
"""vLLM's default batch sizes depend on this."""


def engine_arguments(command: str, model: str, flags: Sequence[str]) -> Any:
    """The HTTP server's own flags are accepted, so that a deployment's line can be pasted whole."""
    register()
    prog, usage = f"attn-backend {command}", "%(prog)s MODEL [options] [vLLM's flags]"
    parser = FlexibleArgumentParser(prog=prog, usage=usage)
    # vLLM expands `--config FILE` only after "serve" and a model.
    make_arg_parser(parser.add_subparsers().add_parser("serve", prog=prog, usage=usage))
    parsed = parser.parse_args(["serve", model, *flags])
    parsed.model = model
    return EngineArgs.from_cli_args(parsed)


def named_backend(arguments: Any) -> str | None:
    """By `--attention-backend` or in `--attention-config`."""
    backend = arguments.attention_backend or arguments.attention_config.backend
    name = getattr(backend, "name", backend)
    return None if name is None or name.lower() == "auto" else name.upper()


def select_backend(arguments: Any, name: str | None = NAME) -> None:
    """With None, vLLM chooses."""
    arguments.attention_backend, arguments.attention_config.backend = name, None
