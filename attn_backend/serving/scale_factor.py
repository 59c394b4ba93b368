"""A request's `softmax_scale_factor`: which values are valid, and how it keys the prefix cache."""

from __future__ import annotations

from numbers import Real

import numpy as np

KEY = "softmax_scale_factor"
# Far beyond any use, yet a logit times the factor stays finite and nonzero in float32.
LEAST, MOST = 1e-6, 1e6

_SALT_PREFIX = f"{KEY}="


def parse(value: object) -> float:
    """The factor as the kernel will see it, in float32."""
    if isinstance(value, bool) or not isinstance(value, Real) or not LEAST <= value <= MOST:  # type: ignore[operator]
        raise ValueError(f"{KEY} must be a number from {LEAST:g} to {MOST:g}, not {value!r}.")
    return float(np.float32(float(value)))


def salted(cache_salt: str | None, factor: float, rope: str = "") -> str | None:
    """A salt that two requests share only if their factors, RoPEs and own salts are all equal.

    `rope` names any RoPE but the model's own, and holds no colon. A plain request keeps its salt,
    unless that could pass for another's.
    """
    if factor == 1 and not rope and not (cache_salt or "").startswith(_SALT_PREFIX):
        return cache_salt
    return f"{_SALT_PREFIX}{factor!r}{rope}:{cache_salt or ''}"
