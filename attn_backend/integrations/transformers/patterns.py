"""Recognise the mask functions that a window and sequence boundaries can express.

transformers builds a mask function from closures. Each is known here by its code object, and what
it captured gives its parameters. Any other function is evaluated, so it is slower but still right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

_ALL_OF = masking_utils.and_masks().__code__
_LOOK_BACK = masking_utils.sliding_window_overlay(1).__code__
_LOOK_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_SAME_SEQUENCE = masking_utils.packed_sequence_mask_function(None).__code__
# Counts positions from the start of each packed sequence. Early versions of transformers lack it.
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_WITHIN_SEQUENCE = _remap and _remap(None, None).__code__
_COMPILE_READS_CLOSURES = torch.__version__ >= "2.14"


class Pattern(NamedTuple):
    window: tuple[int, int] = (-1, -1)
    sequence_ids: torch.Tensor | None = None
    """[batch, tokens] of a packed batch. A query sees only the keys that have its id."""


def recognise(function: Callable[..., Any], packed: bool = False) -> Pattern | None:
    """`packed` says that another part of the mask keeps the sequences apart."""
    if function is masking_utils.causal_mask_function:
        return Pattern((-1, 0))
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling() and not _COMPILE_READS_CLOSURES:
        return None

    code = _code(function)
    if code is _ALL_OF:
        parts = _captured(function, "mask_functions")
        packed = packed or any(_code(part) is _SAME_SEQUENCE for part in parts)
        return _intersect([recognise(part, packed) for part in parts])
    if code is _LOOK_BACK and (size := _captured(function, "sliding_window")) > 0:
        return Pattern((size - 1, -1))
    if code is _LOOK_AROUND and (size := _captured(function, "sliding_window")) >= 0:
        return Pattern((size, size))
    if code is _SAME_SEQUENCE:
        return Pattern(sequence_ids=_captured(function, "packed_sequence_mask"))
    if code is _WITHIN_SEQUENCE and packed:  # A window is the same wherever a sequence starts.
        return recognise(_captured(function, "mask_function"))
    return None


def _code(function: Callable[..., Any]) -> object:
    return getattr(function, "__code__", function)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _intersect(parts: list[Pattern | None]) -> Pattern | None:
    left, right, ids = -1, -1, None
    for part in parts:
        if part is None or (ids is not None and part.sequence_ids is not None):
            return None
        left, right = _nearer(left, part.window[0]), _nearer(right, part.window[1])
        ids = part.sequence_ids if ids is None else ids
    return Pattern((left, right), ids)


def _nearer(reach: int, other: int) -> int:
    return max(reach, other) if min(reach, other) < 0 else min(reach, other)
