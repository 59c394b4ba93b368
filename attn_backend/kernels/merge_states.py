"""Choose between Triton's merge of two results and PyTorch's. Callers vouch for the shapes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch

from attn_backend.checks import lse_shape
from attn_backend.jit import rehearsal
from attn_backend.kernels.cards import describe
from attn_backend.kernels.pytorch.merge_states import merge_parts
from attn_backend.kernels.selection import families_on
from attn_backend.modes import is_traced, transforms_active
from attn_backend.spec import MAX_VALUE_SIZE


def merge(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE over all the parts' keys, in new tensors."""
    if len(outs) != 2 or not _can_fuse(outs, lses):
        return merge_parts(outs, lses)

    from attn_backend.kernels.triton.merge_states import merge_pair

    merged = outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)
    merge_pair((outs[0], lses[0]), (outs[1], lses[1]), merged)
    return merged


def merge_into(
    out: torch.Tensor, lse: torch.Tensor, part: torch.Tensor, part_lse: torch.Tensor
) -> None:
    """`merge` of two parts, written over the first."""
    if _can_fuse((out, part), (lse, part_lse)):
        from attn_backend.kernels.triton.merge_states import merge_pair

        merge_pair((out, lse), (part, part_lse), (out, lse))
    else:
        out[:], lse[:] = merge_parts((out, part), (lse, part_lse))


def compile_merge(value_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Ready `merge_into` for such outputs, by merging no rows."""
    out = torch.empty(0, 1, value_size, dtype=dtype, device=device)
    lse = out.new_empty(lse_shape(out), dtype=torch.float32)
    merge_into(out, lse, out, lse)


def _can_fuse(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> bool:
    """Neither autograd nor a tracer can see into the kernel."""
    return (
        not is_traced(*outs, *lses)
        and not transforms_active()
        and _runs_triton(outs[0].device)
        and 0 < outs[0].shape[-1] <= MAX_VALUE_SIZE
        and all(out.stride(-1) == 1 for out in outs)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (*outs, *lses)))
    )


@cache
def _runs_triton(device: torch.device) -> bool:
    return (
        (device.type == "cuda" or rehearsal.current is not None)
        and "triton" in families_on(describe(device))
        and find_spec("triton") is not None
    )
