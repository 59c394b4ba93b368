"""What PyTorch's modes ask of a call: autocast's casts, and the transforms that it must refuse."""

from __future__ import annotations

from typing import Any

import torch
from torch._C._functorch import is_batchedtensor, is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from attn_backend.spec import FLOATS

_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY
_PLAIN = torch.Tensor.__torch_dispatch__


def autocast_dtype(q: object) -> torch.dtype | None:
    """The dtype that SDPA would compute in; None if autocast is off on q's device."""
    if not isinstance(q, torch.Tensor) or q.is_meta:
        return None
    kind = "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type  # The last is slow.
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(dtype: torch.dtype | None, *values: Any) -> tuple[Any, ...]:
    """`values` in `dtype`. FP8 stays as it is, and so does all that the checks will refuse."""
    if dtype not in FLOATS:
        return values
    return tuple(
        x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in FLOATS else x for x in values
    )


def cast_for_cache(cache: torch.Tensor, *values: Any) -> tuple[Any, ...]:
    """Autocast for what meets a cache. That is too large to copy, so its own dtype prevails."""
    dtype = autocast_dtype(cache)
    return cast(cache.dtype if dtype is not None and cache.dtype in FLOATS else dtype, *values)


def is_traced(*tensors: object) -> bool:
    """Whether only an operator can reach plain memory: under a tracer, or inside a subclass."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(_MAKE_FX) is not None
    ):
        return True
    for x in tensors:
        if isinstance(x, torch.Tensor) and type(x).__torch_dispatch__ is not _PLAIN:
            return True
    return False


def is_watched(*tensors: object) -> bool:
    """The same, or under a mode that sees operators, as selective checkpointing does."""
    return is_traced(*tensors) or torch._C._len_torch_dispatch_stack() > 0


def transforms_active() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is on. Cheap enough for a hot path."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def may_refuse() -> bool:
    """Whether `refuse_transforms` has anything to look at."""
    return transforms_active() or torch.jit.is_tracing()


def refuse_transforms(caller: str, **tensors: object) -> None:
    """A kernel reads plain memory, so it would lose a tangent and miss a mapped dimension."""
    if torch.jit.is_tracing():
        raise ValueError(f"torch.jit.trace cannot record {caller}; use torch.export")
    if not transforms_active():
        return
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if not torch.compiler.is_compiling() and is_batchedtensor(tensor):
            raise ValueError(
                f"{name} is mapped by vmap, which {caller} does not support; "
                "fold that dimension into the batch, or loop over it"
            )
        refuse_tangent(caller, name, tensor)
        if not torch.compiler.is_compiling() and is_functorch_wrapped_tensor(tensor):
            raise ValueError(
                f"{name} is inside a torch.func transform, which {caller} does not support; "
                "call it outside, and take gradients with torch.autograd.grad"
            )


def refuse_tangent(caller: str, name: str, tensor: torch.Tensor) -> None:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} has a forward-mode tangent, which {caller} cannot carry; "
            "detach it, or use reverse mode"
        )
