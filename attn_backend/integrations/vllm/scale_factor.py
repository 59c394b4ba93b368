"""Where vLLM carries a request's factors, and how it rejects a `softmax_scale_factor`."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from vllm.exceptions import VLLMValidationError

from attn_backend.serving import yarn
from attn_backend.serving.scale_factor import KEY, parse


class BatchFactors(NamedTuple):
    factors: np.ndarray  # float32 [requests], in the batch's order
    query_starts: np.ndarray  # [requests]

    def at(self, rows: np.ndarray) -> np.ndarray:
        """The factors of the requests that own these query rows."""
        return self.factors[np.searchsorted(self.query_starts, rows, side="right") - 1]


batch_factors: ContextVar[BatchFactors | None] = ContextVar("batch_factors", default=None)
"""Set while vLLM builds the metadata of a batch in which some request has a factor."""


def rejection(cause: str) -> VLLMValidationError:
    """An error that ends one request, with status 400 on a server."""
    return VLLMValidationError(f"{KEY} {cause}.", parameter=KEY)


def from_extras(extras: Mapping[str, Any] | None) -> float:
    """The factor, or 1 if there is none."""
    if not extras or KEY not in extras:
        return 1.0
    try:
        return parse(extras[KEY])
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=KEY) from None


def extras_of(params: Any) -> Mapping[str, Any]:
    """`params` is a request's `SamplingParams` or its `PoolingParams`."""
    return getattr(params, "extra_args", None) or getattr(params, "extra_kwargs", None) or {}


def from_params(params: Any) -> float:
    return from_extras(extras_of(params))


def yarn_factor(params: Any) -> float:
    """Of a request that the engine core has admitted, and so never "auto"."""
    return float(extras_of(params).get(yarn.KEY) or yarn.NATIVE)
