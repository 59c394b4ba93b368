"""Settle a request's `yarn_factor` and its room for output, or reject it with the choices."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.utils import length_from_prompt_token_ids_or_embeds

from attn_backend.serving.yarn import FACTORS_KEY, KEY, NATIVE, Asked, Yarn

OPEN_ENDED = "yarn_open_ended"
"""Among a request's extras, says that the server filled in its `max_tokens`."""


def rejection(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter=KEY)


def asked(yarn: Yarn | None, extras: Mapping[str, Any] | None) -> Asked:
    """`yarn` is None on a server that lists no factors."""
    value = (extras or {}).get(KEY)
    if yarn is None:
        if value not in (None, NATIVE):
            raise rejection(
                f"{KEY} {value!r} is not served. The only choice is 1, since the server has no "
                f"{FACTORS_KEY} in its --additional-config."
            )
        return None
    try:
        return yarn.parse(value)
    except ValueError as error:
        raise rejection(str(error)) from None


def room_needed(wanted: Asked, max_tokens: int | None) -> int:
    """Without a factor a request is served as by the native model, which cuts its output short."""
    return max_tokens if max_tokens and wanted is not None else 1


def fit(
    yarn: Yarn, wanted: Asked, prompt_tokens: int, max_tokens: int | None, min_tokens: int = 0
) -> tuple[float, int]:
    """The request's factor, and the most tokens that it may generate. `max_tokens` is its own."""
    try:
        factor = yarn.choose(
            wanted, prompt_tokens, max(room_needed(wanted, max_tokens), min_tokens)
        )
    except ValueError as error:
        raise rejection(str(error)) from None
    return factor, yarn.lengths[factor] - prompt_tokens


def settled(yarn: Yarn, request: Any, max_tokens: int | None) -> Any:
    """An `EngineCoreRequest`'s parameters, with a listed factor if any, and within its length."""
    if request.resumable:
        # No one knows yet how long it will be, and past its limit it would read another table.
        raise rejection(f"A server with {FACTORS_KEY} takes no streamed input; send it whole.")
    params = copy(request.sampling_params)
    extras = dict(params.extra_args or {})
    if extras.pop(OPEN_ENDED, False):
        max_tokens = None
    wanted = asked(yarn, extras)
    if wanted == "auto" and _is_disaggregated(extras):
        # The prefill server is asked for one token, so it could rotate the keys by a lower factor.
        raise rejection(
            f'{KEY} "auto" cannot be used with disaggregated prefill, whose two servers could '
            f"choose differently; give a number. {yarn.choices}"
        )
    prompt = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
    factor, room = fit(yarn, wanted, prompt, max_tokens, params.min_tokens)
    params.max_tokens = min(params.max_tokens or room, room)
    if wanted is not None:
        params.extra_args = extras | {KEY: factor}
    return params


def _is_disaggregated(extras: Mapping[str, Any]) -> bool:
    transfer = extras.get("kv_transfer_params")
    return isinstance(transfer, Mapping) and any(
        transfer.get(side) for side in ("do_remote_decode", "do_remote_prefill")
    )
