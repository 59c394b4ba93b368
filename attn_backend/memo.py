"""Check a call once. Its checks read only its signature, so an equal one passes them too."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

from torch import Tensor

_Value = TypeVar("_Value")


class Memo(dict[Hashable, _Value]):
    """A dict that starts anew when it is full."""

    def __init__(self, room: int = 1024) -> None:
        self._room = room

    def keep(self, key: Hashable, value: _Value) -> _Value:
        if len(self) >= self._room:
            self.clear()
        self[key] = value
        return value


def signature(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """All but the tensors' addresses and contents. With an unusual value, it equals no other."""
    try:
        return tuple(
            [
                None
                if x is None
                else (x.shape, x.stride(), x.dtype, x.device)
                if isinstance(x, Tensor)
                else (type(x), x)
                if type(x) in (int, float, bool, str)
                else object()
                for x in values
            ]
        )
    except RuntimeError:  # A nested tensor has no shape.
        return (object(),)
