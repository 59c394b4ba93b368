"""Tell the user, once, about a slower path that they did not ask for."""

from __future__ import annotations

import logging
from functools import cache

_log = logging.getLogger(__name__)


@cache
def warn_fallback(what: str, why: str, way_out: str) -> None:
    _log.warning("attn_backend uses the slower %s, %s. %s.", what, why, way_out)


def warn_slower_backward(taken: str, passed_over: str, cause: str) -> None:
    way_out = "Meet that need for full speed; the gradients are right either way"
    warn_fallback(f"{taken} backward pass", f"not {passed_over}: {cause}", way_out)
