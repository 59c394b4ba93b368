"""Repeat the launches of a call that comes again with the same tensors and options.

A model's steps meet the same few addresses, since PyTorch's allocator reuses its blocks. Checks and
launch parameters follow from the tensors' addresses, shapes, strides and dtypes alone, so such a
call needs neither.

Only our CUDA launches are repeated. So a call is kept only if they were given each of its tensors,
and no other: a copy, a cast or another family's kernel would break one rule or the other.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attn_backend import kept_plans
from attn_backend.jit.recording import Recording, current
from attn_backend.kernels.debug import is_debugging
from attn_backend.kernels.selection import forced_family
from attn_backend.memo import Memo

_PLAIN = {type(None), bool, int, float, str}
_SEEN = Recording()


class _Kept(threading.local):
    def __init__(self) -> None:
        self.recordings: Memo[Recording] = Memo(2048)


_kept = _Kept()


def run(
    function: Callable[..., object],
    *arguments: object,
    tensors: Sequence[Any],
    results: Sequence[torch.Tensor | None] = (),
    options: tuple[Any, ...],
) -> None:
    """Call `function`, or repeat what it launched. It leaves its results in some of its arguments.

    The keywords list all that those hold. Any tensor but the first may be None. `results` are the
    tensors whose shapes and dtypes follow from the rest, which are quicker to compare.
    """
    device = tensors[0].device
    if not kept_plans.may_keep(device) or is_debugging():
        function(*arguments)
        return
    recordings = _kept.recordings
    try:
        key = (
            function, forced_family(None), options, *map(type, options),
            *[
                None if x is None else (x.data_ptr(), x.shape, x.stride(), x.dtype, x.get_device())
                for x in tensors
            ],
            *[None if x is None else x.data_ptr() for x in results],
        )  # fmt: skip
        known = recordings.get(key)
    except (AttributeError, RuntimeError, TypeError):
        key, known = (), None  # `function` will name the argument at fault.
    if known is None:  # Many calls never come again, so the first is not recorded.
        function(*arguments)
        if key and _PLAIN.issuperset(map(type, options)):
            recordings.keep(key, _SEEN)
    elif not _repeat(known, device):
        current.recording = recording = Recording()
        try:
            function(*arguments)
        finally:
            current.recording = None
        if recording.ready and _is_whole(recording, (*tensors, *results)):
            recording.given.clear()
            recordings[key] = recording


def _repeat(recording: Recording, device: torch.device) -> bool:
    held = []
    for length, dtype, address in recording.temporaries:
        held.append(torch.empty(length, dtype=dtype, device=device))
        if held[-1].data_ptr() != address:
            return False
    if not (recording.ready and recording.ready()):
        return False
    for launch in recording.launches:
        launch()
    return True


def _is_whole(recording: Recording, tensors: Sequence[torch.Tensor | None]) -> bool:
    wanted = [x.data_ptr() for x in tensors if x is not None]
    given = [x.data_ptr() for x in recording.given if x is not None and isinstance(x, torch.Tensor)]
    own = [address for _, _, address in recording.temporaries]
    own += [x.data_ptr() for x in recording.constants]
    takes_all = all(given.count(address) >= wanted.count(address) for address in wanted)
    return takes_all and {*given} <= {*wanted, *own}
