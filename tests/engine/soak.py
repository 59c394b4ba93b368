"""Many mixed requests through `vllm serve`, with aborts, preemption, prefix hits and factors."""

import http.client
import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tests.engine.jobs import SHARE_READILY, Job
from tests.engine.served import HOST, ask, serving


class Usage(NamedTuple):
    compiles: int
    mebibytes: float
    """Of all the server's processes on the host, and of its worker's allocator on the card."""


class Report(NamedTuple):
    at_start: Usage
    warm: Usage
    """After a quarter of the requests."""
    at_end: Usage
    metrics: str


def soaked(soak, settings, clients, pages, name="soak", model="gpt-oss"):
    """`pages` should be too few for all clients at once."""
    longest = soak.longest_prompt + soak.longest_answer
    if soak.yarn_factors:
        yarn = {
            "yarn_factors": soak.yarn_factors,
            "yarn_base_length": -(-longest // max(soak.yarn_factors)),
        }
        settings = settings | {"additional_config": yarn}
    settings = settings | {
        "block_size": 16,
        "max_model_len": longest,
        "max_num_seqs": clients,
        "max_num_batched_tokens": 512,
        "num_gpu_blocks_override": pages,
        "worker_extension_cls": "tests.engine.probe.Probe",
    }
    # Development mode lets a client call the probe.
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    environment[SHARE_READILY] = "1"
    return Job(name, model, (), settings, environment, served=True, soak=soak)


def run(job, model_path):
    seeds, warm_up = range(job.soak.requests), job.soak.requests // 4
    with (
        serving(model_path, job.settings) as (server, port),
        ThreadPoolExecutor(job.settings["max_num_seqs"]) as clients,
    ):
        usages = [_usage(server, port)]
        for part in (seeds[:warm_up], seeds[warm_up:]):
            list(clients.map(partial(_request, job.soak, port), part))
            usages.append(_usage(server, port))
        return Report(*usages, ask(port, "/metrics").decode())


def assert_steady(report):
    print(
        f"\n{report.warm.mebibytes:.0f} MiB in use once warm, {report.at_end.mebibytes:.0f} after"
    )
    assert report.at_end.compiles == report.at_start.compiles
    assert report.at_end.mebibytes - report.warm.mebibytes < 64
    for counter in ("num_preemptions_total", "prefix_cache_hits_total"):
        count = re.search(rf"^vllm:{counter}\S* (\S+)", report.metrics, re.MULTILINE)[1]
        assert float(count) > 0, counter


def _request(soak, port, seed):
    rng = random.Random(seed)
    story = random.Random(rng.randrange(4))  # A few prefixes recur.
    length = rng.choice((round(soak.longest_prompt ** rng.random()), soak.longest_prompt))
    answer = rng.randint(1, soak.longest_answer)
    body = {
        "prompt": [story.randrange(1, 100) for _ in range(length)],
        "max_tokens": answer,
        "ignore_eos": True,
        "logprobs": 0,
        "return_tokens_as_token_ids": True,
        "vllm_xargs": {"softmax_scale_factor": rng.choice((1, 1, 0.7, 1.3))},
    }
    if soak.yarn_factors:  # "auto" takes the least that reaches, which is often none.
        body["vllm_xargs"]["yarn_factor"] = rng.choice(("auto", "auto", max(soak.yarn_factors)))
    if seed % 10 == 3:
        return _abort(port, body)
    (choice,) = json.loads(ask(port, "/v1/completions", json.dumps(body)))["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    # The server writes a log-probability that is not finite as -9999.
    assert len(logprobs) == answer and all(math.isfinite(x) and x > -9999 for x in logprobs)


def _abort(port, body):
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        streamed = json.dumps(body | {"stream": True})
        connection.request(
            "POST", "/v1/completions", streamed, {"Content-Type": "application/json"}
        )
        with connection.getresponse() as response:
            assert response.status == http.client.OK and response.read(1)


def _usage(server, port):
    import psutil

    answer = ask(port, "/collective_rpc", json.dumps({"method": "probe_usage"}))
    (worker,) = json.loads(answer)["results"]
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    on_host = sum(process.memory_info().rss for process in processes)
    return Usage(worker["compiles"], (on_host + worker["bytes_on_card"]) / 2**20)
