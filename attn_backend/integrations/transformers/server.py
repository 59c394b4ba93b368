"""transformers' OpenAI-compatible server, with its models on our kernels."""

from __future__ import annotations

import logging
import os
from functools import wraps
from typing import Any

import torch
import typer
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from attn_backend.integrations.transformers import hooks
from attn_backend.integrations.transformers.loading import NAME
from attn_backend.kernels.cards import describe

_log = logging.getLogger("transformers.cli.attn_backend")  # so that --log-level applies


class Loader(ModelLoader):
    """The model's process unpickles it, and so imports the integration too."""

    def load_model_and_processor(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        self.attn_implementation = NAME
        if _is_before_ampere(self.device):
            self._suit_an_old_card()
        model, processor = super().load_model_and_processor(model_id, *args, **kwargs)
        _log.info(
            "Attention: %s, %s, %s", model.config._attn_implementation, model.dtype, model.device
        )
        return model, processor

    def _suit_an_old_card(self) -> None:
        self.dtype: Any
        if self.dtype == "auto":
            _log.warning("Loading in float16, as this card has no bfloat16; --dtype overrides it")
            self.dtype = torch.float16
        # transformers would swap RMSNorm for a Triton kernel from the Hub, whatever the card.
        if "USE_HUB_KERNELS" not in os.environ:
            _log.info("Using no kernels from the Hub on this card; USE_HUB_KERNELS=1 overrides it")
            os.environ["USE_HUB_KERNELS"] = "0"


def _is_before_ampere(device: str | int) -> bool:
    if device == "auto":
        device = 0 if torch.cuda.is_available() else "cpu"
    card = describe(torch.empty(0, device=device).device)
    return card.vendor == "nvidia" and card.capability < (8, 0)


@wraps(Serve, assigned=("__annotations__",), updated=())  # typer makes flags of the signature.
def _serve(**options: Any) -> None:
    if options["force_model"] is None:
        raise typer.BadParameter("name the model to serve", param_hint="MODEL")
    if options.pop("attn_implementation") not in (None, NAME):
        raise typer.BadParameter(
            f"this server runs on {NAME}; for any other, run transformers serve",
            param_hint="--attn-implementation",
        )
    if options["compile"] and options["continuous_batching"]:
        raise typer.BadParameter(
            "add --no-continuous-batching, as transformers compiles only generate()",
            param_hint="--compile",
        )
    Serve(**options)


def main(flags: list[str]) -> None:
    """Serve until interrupted. It ends the process, as typer does."""
    hooks.patch_loader(Loader)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_serve)
    # "auto" would spread even a small model over every card, and the cache lies on one.
    device = "cuda:0" if torch.cuda.device_count() else "cpu"
    defaults = {"continuous_batching": True, "host": "127.0.0.1", "device": device}
    app(flags, prog_name="attn-backend serve", default_map=defaults)
