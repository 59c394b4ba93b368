"""What the HTTP server does with a request's factors. `hooks` puts these around vLLM's methods.

They are checked as the request is parsed. By `process_inputs`, a streamed response has sent status
200, a beam search has lost the keys, and an unset `max_tokens` has been filled in.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from attn_backend.integrations.vllm import scale_factor, versions
from attn_backend.integrations.vllm.yarn import requests
from attn_backend.serving.yarn import KEY as YARN_KEY
from attn_backend.serving.yarn import NATIVE, Yarn

create_error_response = versions.resolve(
    "vllm.entrypoints.serve.exception_handling.error_response:create_error_response"
)

KEYS = (scale_factor.KEY, YARN_KEY)

# Their requests keep unknown fields, and `_extras` finds the keys there.
_PATHS_WITH_KEYS = (
    "/completions",
    "/completions/batch",
    "/completions/render",
    "/responses",
    "/responses/render",
    "/audio/transcriptions",
    "/audio/translations",
)

current_yarn: Callable[[], Yarn | None] = lambda: None  # noqa: E731
"""Of the process's latest front end. The methods that are wrapped here are told of no engine."""

_prompt_tokens: ContextVar[int | None] = ContextVar("prompt_tokens", default=None)


def _extras(request: Any) -> dict[str, Any]:
    """`vllm_xargs`, and the keys at the body's top level, where `extra_body` puts them."""
    extras, top_level = dict(request.vllm_xargs or {}), request.model_extra or {}
    for key in KEYS:
        if (value := top_level.get(key)) is None:
            continue
        if key in extras and extras[key] != value:
            raise VLLMValidationError(
                f"{key} is {value!r} in the body and {extras[key]!r} in vllm_xargs; give it once.",
                parameter=key,
            )
        extras[key] = value
    return extras


def _own_max_tokens(request: Any) -> int | None:
    names = ("max_completion_tokens", "max_tokens", "max_output_tokens")
    values = (vars(request).get(name) for name in names if name in request.model_fields_set)
    return next((value for value in values if value is not None), None)


def _admit(
    extras: dict[str, Any], own_max_tokens: int | None, min_tokens: int, prompt_tokens: int | None
) -> int:
    """Check a request, and complete its `extras`. Returns its room for output; 0 if unknown."""
    yarn = current_yarn()
    scale_factor.from_extras(extras)
    wanted = requests.asked(yarn, extras)
    if wanted is not None and own_max_tokens is None:
        extras[requests.OPEN_ENDED] = 1
    if yarn is None or prompt_tokens is None:
        return 0
    return requests.fit(yarn, wanted, prompt_tokens, own_max_tokens, min_tokens)[1]


def _sample(inner: Any, request: Any, max_tokens: int, *args: Any, **kwargs: Any) -> Any:
    extras, prompt_tokens = _extras(request), _prompt_tokens.get()
    _prompt_tokens.set(None)  # The endpoints that only render measure none.
    room = _admit(
        extras, _own_max_tokens(request), vars(request).get("min_tokens", 0), prompt_tokens
    )
    if extras:
        request.vllm_xargs = extras
    return inner(request, min(max_tokens, room) if room else max_tokens, *args, **kwargs)


def _search(inner: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    extras, cause = _extras(request), "cannot be used with beam search; leave one of them out"
    if scale_factor.from_extras(extras) != 1:
        raise scale_factor.rejection(cause)
    if requests.asked(current_yarn(), extras) not in (None, NATIVE):
        raise requests.rejection(f"{YARN_KEY} {cause}.")
    return _sample(inner, request, *args, **kwargs)


def _note_prompt(inner: Any, *args: Any) -> Any:
    """Each endpoint measures a prompt just before it asks the request for that one's parameters."""
    _prompt_tokens.set(tokens := inner(*args))
    if yarn := current_yarn():  # Some would reject the longest prompts without naming the choices.
        requests.fit(yarn, "auto", tokens, None)
    return tokens


async def _complete(inner: Any, serving: Any, request: Any, raw_request: Any = None) -> Any:
    """vLLM writes its default into a completion's body, as if the caller had set `max_tokens`."""
    if raw_request is not None and (await raw_request.json()).get("max_tokens") is None:
        request.model_fields_set.discard("max_tokens")
    return await inner(serving, request, raw_request)


async def _serve_tokens(inner: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """This endpoint's body holds ready-made `SamplingParams`, perhaps from one that renders."""
    params = request.sampling_params
    extras = params.extra_args or {}
    is_own = request.is_sampling_param_provided("max_tokens") and requests.OPEN_ENDED not in extras
    _admit(extras, params.max_tokens if is_own else None, params.min_tokens, len(request.token_ids))
    return await inner(serving, request, *args, **kwargs)


def _truncate(inner: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """A prompt that is to be cut to fit must fit its own factor, and not the server's largest."""
    params, yarn = inner(request, *args, **kwargs), current_yarn()
    if yarn is None or params.truncate_prompt_tokens != -1:
        return params
    wanted = requests.asked(yarn, _extras(request))
    room = yarn.limit(wanted) - requests.room_needed(wanted, _own_max_tokens(request))
    return replace(params, truncate_prompt_tokens=max(room, 1))


def _name_choices(inner: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM itself rejects what is beyond the largest factor, before we see it."""
    try:
        return inner(*args, **kwargs)
    except VLLMValidationError as error:
        if (yarn := current_yarn()) is not None:
            error.args = (f"{error.args[0]} {yarn.choices}",)
        raise


class _RefuseLostKeys:
    """Answers 400 where an endpoint would drop one of `KEYS` from the body's top level."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"].endswith(_PATHS_WITH_KEYS):
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        if key := _top_level_key(body):
            cause = f"{scope['path']} takes no {key} at the body's top level"
            way_out = "put it in vllm_xargs if the endpoint has that, or leave it out"
            answer = create_error_response(f"{cause}; {way_out}.", param=key)
            return await JSONResponse(answer.model_dump(), answer.error.code)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


def _top_level_key(body: bytes) -> str | None:
    if any(key.encode() in body for key in KEYS):
        with suppress(ValueError):  # The endpoint has its own answer to a malformed body.
            if isinstance(fields := json.loads(body), dict):
                return next((key for key in KEYS if fields.get(key) is not None), None)
    return None


def _add_middleware(inner: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
    app.add_middleware(_RefuseLostKeys)  # The first is the innermost, behind authentication.
    return inner(app, *args, **kwargs)


_OPENAI, _SPEECH = "vllm.entrypoints.openai", "vllm.entrypoints.speech_to_text"
_RESPONSE = f"{_OPENAI}.responses.protocol:ResponsesRequest"
_TEXT = (
    f"{_OPENAI}.completion.protocol:CompletionRequest",
    f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest",
)
_SOUND = (
    f"{_SPEECH}.transcription.protocol:TranscriptionRequest",
    f"{_SPEECH}.translation.protocol:TranslationRequest",
)
_TOKENIZING = "vllm.renderers.params:TokenizeParams"

Wraps = tuple[tuple[str, str, Callable[..., Any]], ...]
"""A module or a class, a function of it, and what goes around that."""

WRAPS: Wraps = (
    *((owner, "to_sampling_params", _sample) for owner in (_RESPONSE, *_TEXT, *_SOUND)),
    *((owner, "to_beam_search_params", _search) for owner in (*_TEXT, *_SOUND)),
    ("vllm.entrypoints.serve", "register_vllm_serve_api_routers", _add_middleware),
)
YARN_WRAPS: Wraps = (
    *((owner, "build_tok_params", _truncate) for owner in (_RESPONSE, *_TEXT)),
    ("vllm.entrypoints.serve.engine.serving:BaseServing", "_extract_prompt_len", _note_prompt),
    (f"{_OPENAI}.completion.serving:OpenAIServingCompletion", "create_completion", _complete),
    (
        "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens",
        "serve_tokens",
        _serve_tokens,
    ),
    (_TOKENIZING, "__post_init__", _name_choices),
    (_TOKENIZING, "_text_len_check", _name_choices),
    (_TOKENIZING, "_token_len_check", _name_choices),
    ("vllm.v1.engine.input_processor:InputProcessor", "_validate_prompt_len", _name_choices),
)
"""Only a server that lists factors has these."""
