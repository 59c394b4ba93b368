"""The attention function that a model's layers call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from attn_backend.integrations.dense_mask import Dense, visibility
from attn_backend.integrations.transformers import layouts, paged
from attn_backend.integrations.transformers import shards as sharding
from attn_backend.integrations.transformers.masks import LazyMask, from_values
from attn_backend.integrations.transformers.patterns import Pattern
from attn_backend.modes import autocast_dtype, cast

Tensor = torch.Tensor

# Models hand these to every layer, and they do not change what attention computes.
BYSTANDERS = (
    "position_ids",
    "cache_position",
    "seq_idx",
    "max_length_q",
    "max_length_k",
    "num_items_in_batch",
    "labels",
    "shift_labels",
    "use_cache",
    "layer_idx",
    "deterministic",
)
# These are refused in a call that sets them, and most calls do not.
UNSUPPORTED = {
    "dropout": "set the model's attention dropout to 0, or ",
    "output_attentions": "",
    "head_mask": "",
    "cache": "",  # Continuous batching's, in older versions of transformers
}
# For a tensor that a model hands to its layers: its version, its layouts, and who has used them.
_shared = WeakIdKeyDictionary()


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    paged_layer: paged.PagedLayer | None = None,
    shards: sharding.Shards | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, columns] to [batch, tokens, heads, columns], and no weights."""
    if "read_index" in others:
        raise paged.refusal(f"{type(module).__name__} attends to keys that it has not cached")
    _check_others(others)
    if paged_layer is not None:
        if attention_mask is not None:
            raise paged.refusal(f"{type(module).__name__} brings a mask of its own")
        return paged_layer.attend(query, key, value, scaling, s_aux, softcap or 0.0), None

    q, k, v = (x.transpose(1, 2) for x in cast(autocast_dtype(query), query, key, value))
    k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (k, v))

    if shards is not None:
        return shards.attend(q, k, v, attention_mask, scaling, s_aux, softcap or 0.0), None
    if getattr(module, sharding.MARK, False):
        raise sharding.refusal(
            f"{type(module).__name__} was not told of the shards; call the whole model, or remove()"
        )

    layout: layouts.Layout
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        if causal and q.shape[1] > 1:
            # No mask means that the prompt starts at key 0. The rest is a static cache's free room.
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        reach = -1 if sliding_window is None else sliding_window - 1
        layout = layouts.padded((reach, 0 if causal else reach))
    else:
        layout = _layout(attention_mask, module, q, k)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        layout = _cut_once(layout, attention_mask, cu_seq_lens_q, cu_seq_lens_k, module, q, k)
    return layout.attend(q, k, v, softmax_scale=scaling, sinks=s_aux, softcap=softcap or 0.0), None


def _refusal(cause: str, way_out: str = "") -> ValueError:
    return ValueError(
        f'attn_backend does not take {cause}; {way_out}use attn_implementation="eager"'
    )


def _check_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if isinstance(value, Tensor):
            if name not in BYSTANDERS:
                raise _refusal(f"{name}, which this model passes to its attention")
        elif name in UNSUPPORTED and value not in (None, False):
            shown = value if isinstance(value, int | float) else type(value).__name__
            raise _refusal(f"{name}={shown}", UNSUPPORTED[name])


def _once_per_pass(
    given: Tensor, context: object, module: torch.nn.Module, make: Callable[[], layouts.Layout]
) -> layouts.Layout:
    """`make()`, shared by the layers of a forward pass that bring the same tensor and context.

    A layer that comes back with the same tensor is in a new pass, and the values may have changed.
    """
    if torch.compiler.is_compiling():
        return make()
    version = None if given.is_inference() else given._version
    known_version, made, layers = _shared.get(given, (version, {}, set()))
    if known_version != version or id(module) in layers:
        made, layers = {}, set()
    if context not in made:
        made[context] = make()
    _shared[given] = (version, made, layers | {id(module)})
    return made[context]


def _layout(mask: Tensor, module: torch.nn.Module, q: Tensor, k: Tensor) -> layouts.Layout:
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    if isinstance(mask, LazyMask):
        if mask.made is None and mask.shape == (batch, 1, queries, keys):
            return mask.restated
        mask = mask.dense()

    def restate() -> layouts.Layout:
        values = _values(mask, q, k)
        if values.dtype != torch.bool and torch.compiler.is_compiling():
            return Dense(values)  # Only at run time can it be told from a bias.
        return from_values(visibility(values))

    return _once_per_pass(mask, (batch, queries, keys), module, restate)


def _values(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """[batch, queries or 1, keys], boolean or additive."""
    if (
        mask.dim() != 4
        or mask.shape[0] not in (1, len(q))
        or (mask.shape[1] != 1 and mask.stride(1) != 0)
        or mask.shape[2] not in (1, q.shape[1])
        or mask.shape[3] < k.shape[1]
    ):
        wanted = [len(q), 1, q.shape[1], k.shape[1]]
        raise _refusal(f"an attention_mask of shape {list(mask.shape)} in place of {wanted}")
    if mask.requires_grad:
        raise _refusal("an attention_mask that requires a gradient")
    return mask[:, 0, :, : k.shape[1]].expand(len(q), -1, -1)


def _cut_once(
    layout: layouts.Layout,
    mask: Tensor | None,
    edges: Tensor | None,
    key_edges: Tensor | None,
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
) -> layouts.Layout:
    """`layout`, in which no query sees across the boundaries that flash-attn's keywords give."""
    batch, tokens = q.shape[:2]
    cause = f"cu_seq_lens_q and cu_seq_lens_k unless both run over the same {batch * tokens} tokens"
    if edges is None or key_edges is None or k.shape[1] != tokens:
        raise _refusal(cause, "leave them out, or ")

    def cut() -> layouts.Layout:
        if not torch.compiler.is_compiling():
            ends = edges.tolist()
            in_order = ends == sorted(ends) == key_edges.tolist()
            if not in_order or ends[:1] + ends[-1:] != [0, batch * tokens]:
                raise _refusal(cause, "leave them out, or ")
        position = torch.arange(batch * tokens, device=q.device)
        ids = torch.searchsorted(edges.to(position), position, right=True)
        if isinstance(layout, layouts.Packed):
            ids = ids + torch.searchsorted(layout.cu_seqlens.to(position), position, right=True)
        ids = ids.view(batch, tokens)
        if isinstance(layout, layouts.Packed) or (
            isinstance(layout, layouts.Padded) and not layout.lengths
        ):
            return layouts.packed(Pattern(layout.window, ids))
        assert mask is not None
        unread = isinstance(mask, LazyMask) and mask.made is None
        values = mask.visibility() if unread else mask  # type: ignore[attr-defined]
        visible = visibility(_values(values, q, k)).to(q.device)
        return from_values(visible & (ids[:, :, None] == ids[:, None]))

    # Without a mask, each layer has made a layout of its own.
    source = layout.window if mask is None and isinstance(layout, layouts.Padded) else layout
    return _once_per_pass(edges, (source, batch, tokens), module, cut)
