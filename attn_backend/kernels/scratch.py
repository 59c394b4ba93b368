"""Memory that a plan needs only while one of its launches runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakValueDictionary

import torch

_owner: ContextVar[Hashable | None] = ContextVar("scratch_owner", default=None)
_shared: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()


@contextmanager
def shared_by(owner: Hashable | None) -> Iterator[None]:
    """Plans built for one `owner` share their scratch, so they must all run on one stream."""
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """`size` bytes, which last as long as some plan holds them."""
    key = (_owner.get(), size, device)
    memory = _shared.get(key)
    if memory is None:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        if key[0] is not None:
            _shared[key] = memory
    return memory
