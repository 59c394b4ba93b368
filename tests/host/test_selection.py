import logging
from dataclasses import replace

import pytest
import torch

from attn_backend import Problem
from attn_backend.kernels.fallback import warn_fallback
from attn_backend.kernels.selection import FAMILIES, KERNEL_VARIABLE, select, support
from attn_backend.kernels.triton import family as triton_family
from attn_backend.spec import FP8, FP8_FNUZ, Card
from tests.cards import CARDS

H100, A100, P100 = CARDS["sm_90"], CARDS["sm_80"], CARDS["sm_60"]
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
    warn_fallback.cache_clear()


# The family for the usual problems in float16, for those in bfloat16, and for the rare ones.
SERVED_BY = {
    "sm_60": ("pascal", "pascal", "torch"),
    "sm_61": ("pascal", "pascal", "torch"),
    "sm_70": ("volta", "pascal", "triton"),
    "sm_75": ("turing", "pascal", "triton"),
    "sm_80": ("ampere", "ampere", "triton"),
    "sm_86": ("ampere", "ampere", "triton"),
    "sm_89": ("ampere", "ampere", "triton"),
    "sm_90": ("hopper", "hopper", "triton"),
    "sm_100": ("ampere", "ampere", "triton"),
    "sm_120": ("ampere", "ampere", "triton"),
    "gfx90a": ("triton",) * 3,  # Its capability reads 9.0, as an H100's does.
    "gfx942": ("triton",) * 3,
    "gfx950": ("triton",) * 3,
    "cpu": ("torch",) * 3,
}
FP16 = replace(GPT_OSS, q_dtype=torch.float16, kv_dtype=torch.float16)
USUAL = [FP16, replace(FP16, kv_dtype=FP8), replace(GPT_OSS, q_dtype=FP8, kv_dtype=FP8)]
BFLOAT16 = [GPT_OSS, replace(GPT_OSS, kv_dtype=FP8)]
RARE = [
    HEAD_100,
    replace(GPT_OSS, page_size=5),
    replace(GPT_OSS, aligned=False),
    replace(GPT_OSS, kv_dtype=FP8_FNUZ),
    replace(GPT_OSS, q_dtype=torch.float32, kv_dtype=torch.float32),
]


@pytest.mark.parametrize("arch", [*CARDS, "cpu"])
def test_the_fastest_able_family_serves_and_those_ahead_say_why_not(arch):
    card, order = CARDS.get(arch, CPU), list(FAMILIES)
    for problems, family in zip((USUAL, BFLOAT16, RARE), SERVED_BY[arch], strict=True):
        for problem in problems:
            verdict = support(card, problem)
            assert select(card, problem).name == verdict.family == family, problem
            assert list(verdict.refusals) == order[: order.index(family)]


def test_what_hopper_lacks_stays_on_tensor_cores():
    assert support(H100, replace(GPT_OSS, alibi=True)).family == "ampere"


@pytest.mark.parametrize(
    ("head_size", "value_size", "kv_dtype", "family"),
    [
        (80, 80, FP8, "hopper"),
        (192, 64, FP8, "hopper"),
        (72, 8, torch.bfloat16, "hopper"),
        (72, 64, FP8, "triton"),
        (64, 72, FP8, "triton"),
        (264, 64, torch.bfloat16, "triton"),
        (64, 512, torch.bfloat16, "triton"),
    ],
    ids=str,
)
def test_hopper_pads_heads_made_of_16_byte_pieces(head_size, value_size, kv_dtype, family):
    problem = replace(GPT_OSS, head_size=head_size, value_size=value_size, kv_dtype=kv_dtype)
    assert support(H100, problem).family == family


def test_hopper_serves_mla_where_one_load_gives_both_k_and_v():
    latent = replace(GPT_OSS, q_heads=256, kv_heads=1, head_size=576, value_size=512, latent=True)
    assert support(H100, latent).family == "hopper"
    assert support(H100, replace(GPT_OSS, head_size=192, value_size=128)).family == "hopper"
    assert support(H100, replace(latent, latent=False)).family == "triton"
    assert support(A100, latent).family == "triton"


def test_hopper_serves_heads_of_512_in_groups_that_fit_a_tile():
    large = replace(GPT_OSS, q_heads=128, kv_heads=2, head_size=512, value_size=512)
    assert support(H100, large).family == "hopper"
    assert support(H100, replace(large, kv_heads=1)).family == "triton"


def test_bfloat16_on_old_tensor_cores_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="use float16"):
        select(CARDS["sm_70"], GPT_OSS, "volta")


def test_a_group_taller_than_the_tile_is_passed_on():
    tall = replace(GPT_OSS, q_heads=128, kv_heads=1)
    assert support(P100, tall).family == "pascal"
    verdict = support(P100, replace(tall, head_size=256, value_size=256))
    assert "at most 64 query heads" in verdict.refusals["pascal"]


def test_without_triton_the_refusal_says_what_to_install(monkeypatch):
    monkeypatch.setattr(triton_family, "_has_triton", lambda: False)
    verdict = support(A100, HEAD_100)
    assert verdict.family == "torch"
    assert "pip install triton" in verdict.refusals["triton"]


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
        (P100, HEAD_100, None, 1),
        (CARDS["sm_75"], GPT_OSS, None, 1),
        (P100, GPT_OSS, None, 0),
        (A100, GPT_OSS, None, 0),
        (H100, HEAD_100, "torch", 0),
        (CPU, GPT_OSS, None, 0),
    ],
)
def test_a_slow_path_that_nobody_asked_for_is_logged_once(caplog, card, problem, kernel, lines):
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            select(card, problem, kernel)
    assert len(caplog.messages) == lines


def test_the_warning_is_one_line_with_what_why_and_the_way_out(caplog):
    with caplog.at_level(logging.WARNING):
        select(CARDS["sm_75"], GPT_OSS)
    (message,) = caplog.messages
    what, way_out = message.split(". ")
    assert what.startswith("attn_backend uses the slower pascal family, not turing: ")
    assert "float16" in what and "hopper" not in what and "\n" not in message
    assert f"{KERNEL_VARIABLE}=pascal" in way_out
