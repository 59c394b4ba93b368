"""Importing this module lets transformers take `attn_implementation="attn_backend"`.

Models build the boolean masks that they build for SDPA. As in eager attention, a mask then decides
alone which keys a query sees.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from attn_backend.integrations.dense_mask import Restated, restate
from attn_backend.ops import attention

_NAME = "attn_backend"
# Models hand these to every layer, and attention has no use for them.
_BYSTANDERS = ("position_ids", "cache_position", "num_items_in_batch", "labels", "shift_labels")
# For each mask: its restated form, and the layers that have used that.
_restated = WeakIdKeyDictionary()


@torch.compiler.disable
def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: torch.Tensor | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From [batch, heads, tokens, columns] to [batch, tokens, heads, columns], and no weights."""
    _check_others(others)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (k, v))
    options: dict[str, Any] = {"softmax_scale": scaling, "sinks": s_aux, "softcap": softcap or 0.0}
    if attention_mask is not None:
        return _restate_once(attention_mask, module, q, k).attend(q, k, v, **options), None

    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if causal and q.shape[1] > 1:
        # No mask means that the prompt starts at key 0. The rest is a static cache's free room.
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    window = (-1, -1) if sliding_window is None else (sliding_window - 1,) * 2
    return attention(q, k, v, causal=causal, window_size=window, **options), None


def _refusal(cause: str) -> ValueError:
    return ValueError(f'attn_backend does not take {cause}; use attn_implementation="eager"')


def _check_others(others: dict[str, Any]) -> None:
    for name in ("dropout", "output_attentions"):
        if others.get(name):
            raise _refusal(f"{name}={others[name]}")
    for name, value in others.items():
        is_paged_cache = name == "cache" and value is not None
        if is_paged_cache or (isinstance(value, torch.Tensor) and name not in _BYSTANDERS):
            raise _refusal(f"{name}, which this model passes to its attention")


def _restate_once(
    mask: torch.Tensor, module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor
) -> Restated:
    """The layers of a forward pass share the work.

    A layer that comes back with the same tensor is in a new pass, and the values may have changed.
    """
    extent = (len(q), q.shape[1], k.shape[1], q.device)
    known_extent, restated, layers = _restated.get(mask, (None, None, set()))
    if known_extent != extent or id(module) in layers:
        restated, layers = restate(_visibility(mask, q, k)), set()
        _restated[mask] = (extent, restated, layers)
    layers.add(id(module))
    return restated


def _visibility(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """[batch, queries, keys] on q's device, from a boolean or an additive mask."""
    if mask.dim() != 4 or mask.shape[1] != 1:
        raise _refusal(f"an attention_mask of shape {list(mask.shape)}, only [batch, 1, q, k]")
    visible = mask
    if mask.dtype != torch.bool:
        visible = mask == 0
        if (
            not mask.is_floating_point()
            or not (visible | (mask <= torch.finfo(mask.dtype).min)).all()
        ):
            raise _refusal("an attention_mask that adds a bias to the logits")
    return visible[:, 0, :, : k.shape[1]].to(q.device).expand(len(q), q.shape[1], k.shape[1])


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
