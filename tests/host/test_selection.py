import logging
from dataclasses import replace

import pytest
import torch

from attn_backend import Problem
from attn_backend.kernels import selection
from attn_backend.kernels.selection import KERNEL_VARIABLE, select, support
from attn_backend.spec import FP8, Card

H100 = Card(vendor="nvidia", capability=(9, 0), multiprocessors=132, shared_bytes=227 * 1024)
A100 = Card(vendor="nvidia", capability=(8, 0), multiprocessors=108, shared_bytes=163 * 1024)
MI210 = Card(vendor="amd", capability=(9, 0), multiprocessors=104, shared_bytes=64 * 1024)
CPU = Card(vendor="cpu")
GPT_OSS = Problem(
    q_heads=64,
    kv_heads=8,
    head_size=64,
    value_size=64,
    q_dtype=torch.bfloat16,
    kv_dtype=torch.bfloat16,
    out_dtype=torch.bfloat16,
    page_size=16,
    window=(127, 0),
)
HEAD_100 = replace(GPT_OSS, head_size=100, value_size=100)


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv(KERNEL_VARIABLE, raising=False)
    selection._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("card", "problem", "family"),
    [
        (H100, GPT_OSS, "hopper"),
        (H100, replace(GPT_OSS, q_dtype=FP8, kv_dtype=FP8), "hopper"),
        (H100, HEAD_100, "torch"),
        (H100, replace(GPT_OSS, page_size=5), "torch"),
        (H100, replace(GPT_OSS, aligned=False), "torch"),
        (A100, GPT_OSS, "torch"),
        (MI210, GPT_OSS, "torch"),
        (CPU, GPT_OSS, "torch"),
    ],
)
def test_the_fastest_able_family_serves(card, problem, family):
    verdict = support(card, problem)
    assert select(card, problem).name == verdict.family == family
    assert list(verdict.refusals) == ([] if family == "hopper" else ["hopper"])


def test_the_argument_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, "torch")
    assert select(H100, GPT_OSS).name == "torch"
    assert select(H100, GPT_OSS, "hopper").name == "hopper"


def test_a_forced_family_that_cannot_serve_gives_the_cause_and_the_way_out(monkeypatch):
    with pytest.raises(ValueError, match=r"kernel='hopper'.*sm_90.*Leave kernel unset"):
        select(A100, GPT_OSS, "hopper")
    monkeypatch.setenv(KERNEL_VARIABLE, "hopper")
    with pytest.raises(ValueError, match=f"{KERNEL_VARIABLE}='hopper'.*Leave {KERNEL_VARIABLE}"):
        select(H100, HEAD_100)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ({"kernel": "hopper"}, "sm_90"),
        ({"kernel": "fastest"}, "no such family"),
        ({"softmax_scale": 0.0}, "softmax_scale must be positive"),
    ],
)
def test_the_query_answers_no_without_raising(query, cause):
    verdict = support(CPU, GPT_OSS, **query)
    assert verdict.family is None
    assert cause in str(verdict)


@pytest.mark.parametrize(
    ("card", "problem", "kernel", "lines"),
    [
        (H100, HEAD_100, None, 1),
        (A100, GPT_OSS, None, 1),
        (H100, HEAD_100, "torch", 0),
        (CPU, GPT_OSS, None, 0),
    ],
)
def test_a_slow_path_that_nobody_asked_for_is_logged_once(caplog, card, problem, kernel, lines):
    with caplog.at_level(logging.WARNING, logger=selection.__name__):
        for _ in range(3):
            select(card, problem, kernel)
    assert ["not hopper" in message for message in caplog.messages] == [True] * lines
