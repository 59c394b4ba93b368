"""Train a causal language model with each batch's tokens spread over a process group."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from attn_backend.integrations.transformers.loading import NAME
from attn_backend.integrations.transformers.shards import MARK, Shards, refusal
from attn_backend.nn.core import CoreFactory
from attn_backend.parallel import RingCore, shard
from attn_backend.parallel.transport import Transport

Tensor = torch.Tensor

IGNORED = -100  # a label that takes no part in the loss
_SERVED_LAYERS = {"full_attention", "sliding_attention"}
_BY_LONGEST_POSITION = ("dynamic", "longrope")
_FLASH_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_ONLY_VALUES = {
    "use_cache": False,
    "return_dict": True,
    "logits_to_keep": 0,
    "ignore_index": IGNORED,
}
"""Keywords of `forward`, each with the one value that is served."""


class ContextParallel:
    """From now on `model` takes a whole batch, the same on each rank, and computes its own shard.

    Its `loss` is the whole batch's, and the mean of the ranks' gradients is that loss's gradient,
    as FSDP and DDP expect. Its other results are the shard's.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        core: Any = RingCore,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if cause := _obstacle(model):
            raise refusal(f"{type(model).__name__} {cause}")
        self._model, self._transport = model, Transport(group)
        self._core: CoreFactory = cache(partial(core, group=group))
        self._hooks = (
            model.register_forward_pre_hook(self._shard, with_kwargs=True),
            model.register_forward_hook(self._add_loss, with_kwargs=True),
        )
        for module in model.modules():
            setattr(module, MARK, True)

    def remove(self) -> None:
        """Let each rank compute whole batches again, as `generate` needs."""
        for hook in self._hooks:
            hook.remove()
        for module in self._model.modules():
            setattr(module, MARK, False)

    def _shard(
        self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        given = {name: value for name, value in named.items() if value is not None}
        name = "input_ids" if "input_ids" in given else "inputs_embeds"
        tokens = given.pop(name)
        targets, count = _targets(given, tokens.device)
        if targets is not None and model.loss_function is not ForCausalLMLoss:
            raise refusal(
                "the model has a loss_function of its own; leave the labels out, and compute "
                "the loss from the shard's logits"
            )
        mask = given.pop("attention_mask", None)
        if mask is not None:
            _check_padding(mask, targets)
        rows, length = tokens.shape[:2]
        has_edges = "cu_seq_lens_q" in given
        # As in transformers, a batch with a mask is not packed.
        positions, cu_seqlens = _documents(given, mask is None, rows, length, tokens.device)
        _check_the_rest(given)

        if (length if cu_seqlens is None else rows * length) < 2 * self._transport.ranks:
            raise refusal("the batch has fewer than two tokens for each rank")

        def own(whole: Tensor) -> Tensor:
            cut = partial(shard, cu_seqlens=cu_seqlens, group=self._transport.group)
            return cut(whole) if cu_seqlens is None else cut(whole.flatten(0, 1))[None]

        shards = Shards(self._core, cu_seqlens, None if targets is None else own(targets), count)
        if cu_seqlens is not None and not has_edges:
            shards.expect_packed_masks(self._transport)
        sharded = {name: own(tokens), "position_ids": own(positions), "shards": shards}
        return (), given | sharded | {"use_cache": False, "return_dict": True}

    def _add_loss(
        self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        shards: Shards = kwargs["shards"]
        if shards.targets is None:
            return output
        if output.get("aux_loss") is not None:
            raise refusal("the routers' loss would count only a shard; unset output_router_logits")
        logits = output.logits.flatten(0, 1).float()
        targets = shards.targets.flatten().to(logits.device)
        share = functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        share = share / shards.count
        total = self._transport.add_up(share.detach())
        loss = total + self._transport.ranks * (share - share.detach())
        return type(output)(**{**output, "loss": loss})


def _targets(given: dict[str, Any], device: torch.device) -> tuple[Tensor | None, Any]:
    """Each token's next one, and what the sum of their losses is divided by."""
    labels, targets = given.pop("labels", None), given.pop("shift_labels", None)
    count = given.pop("num_items_in_batch", None)
    if targets is None and labels is not None:
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    if targets is None:
        return None, None
    return targets.to(device), (targets != IGNORED).sum().item() if count is None else count


def _check_padding(mask: object, targets: Tensor | None) -> None:
    """No earlier token sees right padding, so it needs no mask."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or (mask.long().diff() > 0).any():
        raise refusal("attention_mask is not one of right padding; pad on the right, or pack")
    if targets is not None and (targets[mask.to(targets.device) == 0] != IGNORED).any():
        raise refusal(f"there are labels at padding; set them to {IGNORED}")


def _documents(
    given: dict[str, Any], may_pack: bool, rows: int, length: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """The positions, and `cu_seqlens` over all rows if some row packs several documents."""
    positions = given.pop("position_ids", torch.arange(length, device=device))
    if positions.dim() > 2:
        raise refusal("position_ids has more than one position for a token")
    positions = positions.expand(rows, length)
    restarts = (positions.diff() != 1) & may_pack
    starts = functional.pad(restarts, (1, 0), value=True).flatten().nonzero()[:, 0]
    cu_seqlens = functional.pad(starts, (0, 1), value=rows * length).int()
    flash = {name: given.pop(name) for name in _FLASH_KEYWORDS if name in given}
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        if flash.get(name, cu_seqlens).tolist() != cu_seqlens.tolist():
            raise refusal(f"{name} and position_ids disagree; restart each document's positions")
    return positions, cu_seqlens if len(starts) > rows else None


def _check_the_rest(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if isinstance(value, Tensor) or name == "past_key_values":
            raise refusal(f"{name} cannot be sharded; leave it out, or call remove() to generate")
        if name in _ONLY_VALUES and value != _ONLY_VALUES[name]:
            raise refusal(f"{name}={value!r} is not served; leave it out, or call remove() first")


def _obstacle(model: PreTrainedModel) -> str | None:
    """Only attention may mix tokens, and it must know them by their `position_ids` alone."""
    if not isinstance(model, PreTrainedModel):
        return "is no model of transformers; pass the one inside it"
    if getattr(model, MARK, False):
        return "is spread already"
    config = model.config.get_text_config()
    if config._attn_implementation != NAME:
        return f'does not run on {NAME}; load it with attn_implementation="{NAME}"'
    if not model.can_generate() or model.config.is_encoder_decoder:
        return "is no causal language model"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "takes no position_ids"
    if others := set(getattr(config, "layer_types", None) or ()) - _SERVED_LAYERS:
        return f"has layers of {', '.join(sorted(others))}"
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Conv1d):
            return "has convolutions along the tokens"
        if any(kind in str(getattr(module, "rope_type", "")) for kind in _BY_LONGEST_POSITION):
            return "scales its RoPE by the longest position, which differs from shard to shard"
    return None
