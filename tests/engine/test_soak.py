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

import pytest

from attn_backend.jit.cache import CACHE_VARIABLE
from tests.engine import models
from tests.engine.served import HOST, ask, serving
from tests.engine.test_on_gpu import SHARING

pytest.importorskip("vllm")
psutil = pytest.importorskip("psutil")


class Soak(NamedTuple):
    requests: int
    clients: int
    longest_prompt: int
    longest_answer: int
    pages: int
    """Too few for all clients at once."""
    settings: dict


GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_AND_PIECEWISE"}}
ON_GPU = Soak(2000, 64, 1500, 100, 600, GRAPHS | SHARING)
ON_CPU = Soak(32, 6, 40, 40, 14, {"enforce_eager": True, "dtype": "float32"})


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "soak",
    [
        pytest.param(ON_GPU, marks=pytest.mark.gpu, id="gpu"),
        pytest.param(ON_CPU, marks=pytest.mark.exhaustive, id="cpu"),
    ],
)
def test_a_busy_server_stays_finite_and_steady(soak, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_BACKEND_CPU", str(int(soak is ON_CPU)))
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", str(int(soak is ON_GPU)))
    monkeypatch.setenv("VLLM_HOST_IP", HOST)
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "kernels"))
    models.save_seeded("gpt-oss", tmp_path / "model")
    settings = soak.settings | {
        "attention_backend": "attn_backend",
        "skip_tokenizer_init": True,
        "block_size": 16,
        "max_model_len": soak.longest_prompt + soak.longest_answer,
        "max_num_seqs": soak.clients,
        "max_num_batched_tokens": 512,
        "num_gpu_blocks_override": soak.pages,
    }
    seeds, warm_up = range(soak.requests), soak.requests // 4

    with (
        serving(str(tmp_path / "model"), settings) as (server, port),
        ThreadPoolExecutor(soak.clients) as clients,
    ):
        kernels = set(tmp_path.glob("kernels/*"))
        assert bool(kernels) == (soak is ON_GPU)
        list(clients.map(partial(_request, soak, port), seeds[:warm_up]))
        before = _mebibytes_in_use(server, soak)
        list(clients.map(partial(_request, soak, port), seeds[warm_up:]))
        after = _mebibytes_in_use(server, soak)
        metrics = ask(port, "/metrics").decode()

    print(f"\n{before:.0f} MiB in use after {warm_up} requests, and {after:.0f} at the end")
    assert set(tmp_path.glob("kernels/*")) == kernels, "a kernel was compiled after start-up"
    assert after - before < 64
    for counter in ("num_preemptions_total", "prefix_cache_hits_total"):
        assert float(re.search(rf"^vllm:{counter}\S* (\S+)", metrics, re.MULTILINE)[1]) > 0, counter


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


def _mebibytes_in_use(server, soak):
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    on_host = sum(process.memory_info().rss for process in processes)
    on_card = _bytes_on_the_card({process.pid for process in processes}) if soak is ON_GPU else 0
    return (on_host + on_card) / 2**20


def _bytes_on_the_card(pids):
    """In a container the driver may know them by other numbers, and then all processes count."""
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    card = nvml.nvmlDeviceGetHandleByIndex(0)
    users = nvml.nvmlDeviceGetComputeRunningProcesses(card)
    theirs = sum(user.usedGpuMemory for user in users if user.pid in pids)
    return theirs or nvml.nvmlDeviceGetMemoryInfo(card).used
