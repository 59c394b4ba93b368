"""A request's `softmax_scale_factor`: which values are valid, and how it keys the prefix cache."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from vllm.exceptions import VLLMValidationError

KEY = "softmax_scale_factor"
# Far beyond any use, yet a logit times the factor stays finite and nonzero in float32.
LEAST, MOST = 1e-6, 1e6

_SALT_PREFIX = f"{KEY}="


def rejection(cause: str) -> VLLMValidationError:
    """An error that ends one request, with status 400 on a server."""
    return VLLMValidationError(f"{KEY} {cause}.", parameter=KEY)


def from_extras(extras: Mapping[str, Any] | None) -> float:
    """The factor as the kernel will see it, in float32; 1 if there is none."""
    if not extras or KEY not in extras:
        return 1.0
    value = extras[KEY]
    if isinstance(value, bool) or not isinstance(value, Real) or not LEAST <= value <= MOST:  # type: ignore[operator]
        raise rejection(f"must be a number from {LEAST:g} to {MOST:g}, not {value!r}")
    return float(np.float32(float(value)))


def from_params(params: Any) -> float:
    """`params` is a request's `SamplingParams` or its `PoolingParams`."""
    return from_extras(getattr(params, "extra_args", None) or getattr(params, "extra_kwargs", None))


def salted(cache_salt: str | None, factor: float) -> str | None:
    """A salt that two requests share only if their factors and their own salts are equal.

    An unscaled request keeps its salt, unless that could pass for a scaled request's.
    """
    if factor == 1 and not (cache_salt or "").startswith(_SALT_PREFIX):
        return cache_salt
    return f"{_SALT_PREFIX}{factor!r}:{cache_salt or ''}"
