"""Tell the user, once, about a slower path that they did not ask for."""

from __future__ import annotations

import logging
from functools import cache

_log = logging.getLogger(__name__)


@cache
def warn_fallback(what: str, why: str, way_out: str) -> None:
    _log.warning("attn_backend uses the slower %s, %s. %s.", what, why, way_out)
