"""Run a job through `vllm serve`, with all its requests in flight at once."""

import http.client
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from tests.engine.jobs import Completion, Outcome

HOST = "127.0.0.1"


def run(job, model_path):
    with serving(model_path, job.settings) as (_, port):
        rejections = [_rejection(port, request) for request in job.rejected]
        answers = {
            name: _exchange(port, path, json.dumps(body))
            for name, (path, body) in job.calls.items()
        }
        with ThreadPoolExecutor(len(job.requests)) as clients:
            completions = list(clients.map(partial(_complete, port), job.requests))
        return Outcome(completions, [], rejections, answers)


@contextmanager
def serving(model_path, settings):
    """The server's process and its port, once it answers."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model_path]
    flags = as_flags(settings)
    with subprocess.Popen([*command, f"--host={HOST}", f"--port={port}", *flags]) as server:
        try:
            _await_health(server, port)
            yield server, port
        finally:
            server.terminate()


def as_flags(settings):
    return [_flag(name, value) for name, value in settings.items()]


def _flag(name, value):
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return flag if value else f"--no-{flag[2:]}"
    return f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _exchange(port, path, body):
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def ask(port, path, body=None):
    status, answer = _exchange(port, path, body)
    if status != http.client.OK:
        raise RuntimeError(f"{path} answered {status}: {answer}")
    return answer.encode()


def _await_health(server, port):
    while server.poll() is None:
        try:
            ask(port, "/health")
        except ConnectionError:
            time.sleep(0.25)
        else:
            return
    raise RuntimeError(f"the server exited with status {server.returncode}")


def _rejection(port, request):
    try:
        _complete(port, request)
    except RuntimeError as error:
        return str(error)
    return ""


def _complete(port, request):
    body = {
        "prompt": request.prompt,
        "max_tokens": request.length,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "vllm_xargs": request.extras,
    }
    if request.switch:
        body[request.switch] = True
    (choice,) = json.loads(ask(port, "/v1/completions", json.dumps(body)))["choices"]
    return Completion(request.prompt, tuple(choice["token_ids"]))
