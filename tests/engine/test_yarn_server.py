"""`vllm serve` with `yarn_factors`: what each endpoint does with a request's factors."""

import json
import re
from dataclasses import replace
from typing import NamedTuple

import pytest

from tests.engine import yarn_jobs
from tests.engine.configs import NATIVE_LENGTH
from tests.engine.harness import for_jobs
from tests.engine.jobs import Request, seeded_requests
from tests.engine.test_on_cpu import JOB_SECONDS, LAUNCH, SETTINGS

__all__ = ["JOB_SECONDS", "LAUNCH"]

(_TEXT,) = seeded_requests([(300, 0)])
CHOICES = "1 (up to 64 tokens), 2 (up to 128 tokens), 4 (up to 256 tokens)"


def words(count):
    return " ".join(f"w{token}" for token in _TEXT.prompt[:count])


def completion(count, **fields):
    body = {"prompt": words(count), "temperature": 0, "ignore_eos": True}
    return "/v1/completions", body | fields


def chat(count, path="/v1/chat/completions", **fields):
    messages = [{"role": "user", "content": words(count)}]
    return path, {"messages": messages, "temperature": 0, "ignore_eos": True} | fields


def batch(count, **fields):
    path, body = chat(count, "/v1/chat/completions/batch", **fields)
    return path, body | {"messages": [body["messages"]]}


def response(count, **fields):
    return "/v1/responses", {"input": words(count), "temperature": 0, "ignore_eos": True} | fields


def message(count, **fields):
    return chat(count, "/v1/messages", model="llama", max_tokens=3, **fields)


def tokens(count, factor, **params):
    params |= {"temperature": 0, "ignore_eos": True, "extra_args": {"yarn_factor": factor}}
    return "/inference/v1/generate", {"token_ids": _TEXT.prompt[:count], "sampling_params": params}


class Served(NamedTuple):
    call: tuple[str, dict]
    prompt: int
    output: int
    yarn: int
    scale: float | None = None


AUTO, FOUR = {"yarn_factor": "auto"}, {"yarn_factor": 4}
TRUNCATED = {"truncate_prompt_tokens": -1, "truncation_side": "right"}
SERVED = {
    "completion": Served(completion(70, max_tokens=3, **FOUR), 70, 3, 4),
    "chat": Served(chat(70, max_tokens=3, **FOUR), 70, 3, 4),
    "batch": Served(batch(70, max_tokens=3, **FOUR), 70, 3, 4),
    "response": Served(response(70, max_output_tokens=3, **FOUR), 70, 3, 4),
    "message": Served(message(70, vllm_xargs=FOUR), 70, 3, 4),
    "tokens": Served(tokens(70, 4, max_tokens=3), 70, 3, 4),
    "scale": Served(chat(55, max_tokens=4, softmax_scale_factor=0.4), 55, 4, 1, 0.4),
    "both": Served(
        completion(70, max_tokens=3, softmax_scale_factor=0.4, vllm_xargs=FOUR), 70, 3, 4, 0.4
    ),
    "no-factor-stops-at-the-native-limit": Served(chat(62, max_tokens=9), 62, 2, 1),
    "a-factor-stops-at-its-limit": Served(chat(126, yarn_factor=2), 126, 2, 2),
    "auto-counts-its-max-tokens": Served(completion(62, max_tokens=3, **AUTO), 62, 3, 2),
    "auto-chat": Served(chat(62, **AUTO), 62, 2, 1),
    "auto-completion": Served(completion(62, **AUTO), 62, 2, 1),
    "auto-response": Served(response(126, **AUTO), 126, 2, 2),
    "auto-tokens": Served(tokens(62, "auto"), 62, 2, 1),
    "truncated": Served(completion(300, max_tokens=2, yarn_factor=2, **TRUNCATED), 126, 2, 2),
}
NO_ROOM = {
    "unlisted": completion(5, yarn_factor=3),
    "unlisted-in-xargs": chat(5, vllm_xargs={"yarn_factor": 8}, stream=True),
    "a-string": response(5, yarn_factor="4", stream=True),
    "true": completion(5, yarn_factor=True),
    "no-factor": completion(64, max_tokens=1),
    "no-factor-streamed": chat(70, stream=True),
    "output": completion(120, max_tokens=9, yarn_factor=2, stream=True),
    "prompt": response(128, yarn_factor=2),
    "message-too-long": message(130, vllm_xargs={"yarn_factor": 2}, stream=True),
    "tokens-too-long": tokens(130, 2),
    "auto": chat(250, max_tokens=7, **AUTO),
    "at-the-longest": response(256, **FOUR),
    "prompt-beyond-all": chat(300, **AUTO),
    "output-beyond-all": completion(5, max_tokens=300, **FOUR),
}
REFUSED = {
    **{name: (call, CHOICES) for name, call in NO_ROOM.items()},
    "twice": (completion(5, yarn_factor=2, vllm_xargs=FOUR), "give it once"),
    "beams": (completion(5, use_beam_search=True, **FOUR), "beam search"),
    "bad-scale": (chat(5, softmax_scale_factor=-1, stream=True), "must be a number"),
    **{
        side: (chat(62, max_tokens=1, kv_transfer_params={side: True}, **AUTO), "give a number")
        for side in ("do_remote_decode", "do_remote_prefill")
    },
    "lost-factor": (message(5, **FOUR), "takes no yarn_factor"),
    "lost-scale": (
        ("/invocations", completion(5, softmax_scale_factor=2)[1]),
        "takes no softmax_scale_factor",
    ),
}
# Two samples each of two prompts, for which "auto" means 1 and 2.
SEVERAL = completion(0, prompt=[words(62), words(126)], n=2, temperature=1, top_k=1, **AUTO)

_JOB = yarn_jobs.job("server", "llama", yarn_jobs.requests(yarn_jobs.MIXED_ROWS, forced=False))
_FLAGS = SETTINGS | _JOB.settings | {"served_model_name": "llama", "enable_scale_out": True}
SERVER = replace(
    _JOB,
    settings={name: value for name, value in _FLAGS.items() if value is not None},
    environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"},
    served=True,
    calls={name: case[0] for name, case in (REFUSED | SERVED).items()} | {"several": SEVERAL},
)


def generated(answer):
    """The tokens in any endpoint's answer."""
    if ids := json.loads(answer).get("choices", [{}])[0].get("token_ids"):
        return tuple(ids)
    return tuple(map(int, re.findall(r"(?<=[\" ])w(\d+)\b", answer)))


@for_jobs(SERVER)
@pytest.mark.parametrize("name", REFUSED)
def test_a_factor_that_cannot_be_used_gets_400_and_the_cause(results, job, name):
    status, answer = results.outcome(job).answers[name]
    assert status == 400, answer
    assert REFUSED[name][1] in answer


@for_jobs(SERVER)
@pytest.mark.parametrize("name", SERVED)
def test_an_endpoint_gives_the_tokens_of_the_requests_factors(results, job, name):
    case, (status, answer) = SERVED[name], results.outcome(job).answers[name]
    assert status == 200, answer
    prompt, output = _TEXT.prompt[: case.prompt], generated(answer)
    assert len(output) == case.output

    def greedy(yarn, scale):
        request = Request((), 0, factor=scale, rope=(yarn, NATIVE_LENGTH) if yarn > 1 else None)
        return tuple(results.reference(job, prompt, output, request=request).argmax(-1).tolist())

    assert output == greedy(case.yarn, case.scale)
    others = {(yarn, scale) for yarn in (1, 2, 4) for scale in (None, case.scale)}
    assert all(output != greedy(*other) for other in others - {(case.yarn, case.scale)})


@for_jobs(SERVER)
def test_auto_is_settled_for_each_prompt_and_holds_for_all_of_its_samples(results, job):
    status, answer = results.outcome(job).answers["several"]
    assert status == 200, answer
    meant = [(62, None)] * 2 + [(126, (2, NATIVE_LENGTH))] * 2
    for choice, (length, rope) in zip(json.loads(answer)["choices"], meant, strict=True):
        output = generated(json.dumps({"text": choice["text"]}))
        request = Request((), 0, rope=rope)
        logprobs = results.reference(job, _TEXT.prompt[:length], output, request=request)
        assert len(output) == 2 and list(output) == logprobs.argmax(-1).tolist()


@for_jobs(SERVER)
def test_the_server_lives_on_and_batches_requests_with_unlike_factors(results, job):
    assert results.shortfalls(job).max() == 0
