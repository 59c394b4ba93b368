"""Note what a call launches, and on which memory, so that `replays` can launch it again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass
class Recording:
    launches: list[Callable[[], None]] = field(default_factory=list)
    given: list[object] = field(default_factory=list)
    """All tensors that the launches were given, among other values."""
    temporaries: list[tuple[int, torch.dtype, int]] = field(default_factory=list)
    """The length, dtype and address of each."""
    constants: list[torch.Tensor] = field(default_factory=list)
    ready: Callable[[], bool] | None = None
    """Readies the state that the launches rely on, or says that it is gone. Only a call that sets
    this can be repeated."""


class _Current(threading.local):
    recording: Recording | None = None


current = _Current()


def temporary(length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Memory that one launch of a call fills for the next."""
    memory = torch.empty(length, dtype=dtype, device=device)
    if current.recording:
        current.recording.temporaries.append((length, dtype, memory.data_ptr()))
    return memory
