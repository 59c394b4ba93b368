"""The mask that a model makes once in each forward pass, and hands to its layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attn_backend.integrations.dense_mask import Dense
from attn_backend.integrations.transformers import layouts
from attn_backend.integrations.transformers.patterns import Pattern, recognise

Tensor = torch.Tensor

_VIEWS = ("data", "T", "mT", "H", "mH", "real", "imag")
# What models, checkpointing and the compiler ask about a tensor.
_QUESTIONS = (
    "__hash__ __len__ size dim numel element_size get_device stride storage_offset is_contiguous "
    "is_floating_point is_complex is_inference is_conj is_neg _is_view untyped_storage"
)
_READS_NO_VALUE = {
    *(
        member.__get__
        for name, member in vars(torch._C.TensorBase).items()
        if inspect.isgetsetdescriptor(member) and name not in _VIEWS
    ),
    *(getattr(Tensor, name) for name in _QUESTIONS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
}


class LazyMask(Tensor):
    """Eager attention's additive mask, [batch, 1, queries, keys], whose values are made on demand.

    Our attention takes `restated`, and never makes them. Any other code that reads the mask gets
    what eager attention would give it, and may change it, so from then on the values decide.
    """

    restated: layouts.Layout
    visibility: Callable[[], Tensor]
    """Makes the boolean mask."""
    made: Tensor | None

    def dense(self) -> Tensor:
        if self.made is None:
            hidden = ~self.visibility().to(self.device)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.made = zeros.masked_fill(hidden, torch.finfo(self.dtype).min)
        return self.made

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READS_NO_VALUE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # `generate`, checkpointing, `device_map` and FSDP call these as they pass a mask on.
        if func in (Tensor.contiguous, Tensor.detach, Tensor.to) and _is_unread(mask := args[0]):
            like = func(torch.empty(0, dtype=mask.dtype, device=mask.device), *args[1:], **kwargs)
            if like.dtype == mask.dtype and like.device == mask.device:
                return mask
            if like.is_floating_point():
                return _lazy(mask.restated, mask.visibility, mask.shape, like.dtype, like.device)
        args, kwargs = tree_map_only(LazyMask, lambda mask: mask.dense(), (args, kwargs))
        return func(*args, **kwargs)


def _is_unread(mask: object) -> bool:
    return isinstance(mask, LazyMask) and mask.made is None


def _lazy(
    restated: layouts.Layout,
    visibility: Callable[[], Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
) -> LazyMask:
    # The storage is one NaN, so that code which gets around `__torch_function__` cannot look right.
    mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.restated, mask.visibility, mask.made = restated, visibility, None
    return mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> LazyMask | None:
    """The function for `AttentionMaskInterface`. It gives None only where eager's does."""
    live = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if live is not None:
        live = live[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    can_skip = allow_is_bidirectional_skip and (local_size is None or kv_length < local_size)
    # A decode step keeps even a mask of ones, so that a compiled model meets one layout only.
    if live is not None and (q_length > 1 or can_skip) and not is_tracing(live) and live.all():
        live = None
    if can_skip and live is None:
        return None

    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache's own counter, which the layers advance.
    visibility = partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    shape = (batch_size, 1, q_length, kv_length)
    pattern = None if use_vmap else recognise(mask_function)  # vmap is for a model's own functions.
    end = q_offset + q_length - kv_offset
    restated = None if pattern is None else _fit(pattern, live, shape, end, device)
    return _lazy(restated or from_values(visibility()[:, 0]), visibility, shape, dtype, device)


def from_values(visible: Tensor) -> layouts.Layout:
    """`visible` is boolean, [batch, queries or 1, keys]."""
    return layouts.same_keys_for_all(visible[:, 0]) if visible.shape[1] == 1 else Dense.of(visible)


def _fit(
    pattern: Pattern,
    live: Tensor | None,
    shape: tuple[int, int, int, int],
    end: int | Tensor,
    device: torch.device | str,
) -> layouts.Layout | None:
    """The layout that needs no look at the mask's values, if there is one.

    `live` [batch, keys] is false at padding, and the last query is at key `end - 1`.
    """
    batch, _, queries, keys = shape
    window, ids = pattern
    ends_with_keys = not isinstance(end, Tensor) and end == keys
    if ids is not None:
        fits = live is None and ends_with_keys and queries == keys == ids.shape[1]
        return layouts.packed(pattern) if fits else None
    if live is None and (ends_with_keys or window == (-1, -1)):
        return layouts.padded(window)
    if live is not None and window == (-1, -1):
        return layouts.same_keys_for_all(live)
    if not ends_with_keys and (window[1] != 0 or (not isinstance(end, Tensor) and end > keys)):
        return None

    ends = (torch.zeros(batch, dtype=torch.int64, device=device) + end).clamp(max=keys)
    if live is None:
        return layouts.padded(window, seqused_k=ends)
    if queries == 1 or is_tracing(live):
        return None
    return layouts.under_padding(window, live, queries, ends)
