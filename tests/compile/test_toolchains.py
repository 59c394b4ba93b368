"""The kernels build with each compiler that a supported PyTorch brings, for newer cards too."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from attn_backend.jit import cache, compiler, nvrtc
from attn_backend.kernels.cuda import append, indexer, rope
from attn_backend.kernels.cuda.sm90 import backward_tuning
from attn_backend.kernels.cuda.sm90.target import ARCH
from attn_backend.kernels.cuda.variant import cache_write_source, planner_source
from attn_backend.kernels.selection import FAMILIES
from attn_backend.spec import FP8
from tests.cards import CARDS
from tests.compile.test_hopper_kernels import DECODE, PREFILL, variant
from tests.engine.releases import ROOT, V0_19
from tests.toolchains import use_nvrtc
from tests.training.test_fused_backward import problem

BF16 = torch.bfloat16
SOURCES = {
    "planner": planner_source(90),
    "cache_write": cache_write_source(BF16, FP8, 90),
    "append": append.SOURCE,
    "rope": rope.source(90, BF16, torch.float32, 64),
    "mla-bf16": variant(576, BF16, BF16, 1, group=16, latent=True).source,
    "mla-fp8": variant(576, FP8, FP8, 1, group=16, latent=True).source,
    "mla-sparse": variant(
        576, BF16, torch.uint8, 1, latent=True, indexed=True, kv_format="fp8_ds_mla", page_size=64
    ).source,
    **{f"indexer-{name}": source for name, source in indexer.sources(90, 64).items()},
    **{
        f"backward-{name}-{'ordered' if ordered else 'unordered'}": launch.source
        for ordered in (True, False)
        for name, launch in backward_tuning.launches(problem(128), ordered).items()
    },
    **{f"decode-{name}": chosen.source for name, chosen in DECODE.items()},
    **{f"prefill-{name}": chosen.source for name, chosen in PREFILL.items()},
}
QUICK = (
    "planner",
    "cache_write",
    "mla-fp8",
    "decode-bf16-64",
    "prefill-bf16-64",
    "prefill-fp8-128",
)


def use_older_nvrtc(monkeypatch, version):
    if not (folder := Path(sys.prefix, f"nvrtc-{version}")).exists():
        pytest.skip(f"`make test` installs NVRTC {version}")
    use_nvrtc(monkeypatch, folder)
    assert version.startswith("{}.{}.".format(*compiler.version(ARCH)))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.exhaustive]) for n in SOURCES]
)
@pytest.mark.parametrize("version", ["12.6.85", "12.8.93"])
def test_cuda_12_builds_hoppers_kernels_without_serialising_them(version, name, monkeypatch):
    use_older_nvrtc(monkeypatch, version)
    slowdown = compiler.compile_source(SOURCES[name], ARCH).slowdown
    assert "serialised" not in slowdown
    assert ("uniform registers" in slowdown) == (
        version < "12.8" and name[:3] in ("mla", "pre", "bac")
    )


def test_a_serialised_build_is_used_and_warned_of_at_every_start(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    source = PREFILL["bf16-64"].source
    starved = source.config.replace("kConsumerRegisters = 160", "kConsumerRegisters = 128")
    for _ in ("compiled", "fetched"):
        caplog.clear()
        cache._warn_slow.cache_clear()
        assert cache.cubin(replace(source, config=starved), ARCH).startswith(b"\x7fELF")
        assert "serialised" in caplog.text and "install a build of PyTorch" in caplog.text


@pytest.mark.parametrize(
    ("version", "card", "target"),
    [("12.8.93", 103, 100), ("12.8.93", 121, 120), (None, 107, 103), (None, 129, 121)],
)
def test_an_unlisted_card_gets_the_nearest_lower_target(version, card, target, monkeypatch):
    if version:
        use_older_nvrtc(monkeypatch, version)
    elif compiler.version(ARCH) != (13, 0):
        pytest.skip("these are the targets that NVRTC 13.0 lacks")
    wanted = FAMILIES["ampere"].target(replace(CARDS["sm_120"], capability=divmod(card, 10)))
    compiled = compiler.compile_source(cache_write_source(BF16, FP8, wanted.isa), wanted.arch)
    assert f"for 'sm_{target}'" in compiled.log


def test_a_card_of_an_unknown_generation_is_refused(monkeypatch):
    use_older_nvrtc(monkeypatch, "12.6.85")
    with pytest.raises(nvrtc.CompileError, match=r"12\.6 cannot build for sm_120.*newer CUDA"):
        nvrtc.for_arch("sm_120")


@V0_19.needed
def test_the_oldest_triton_compiles_every_key_source_and_cache_format():
    command = [V0_19.python, "-m", "tests.compile.triton_sample"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).startswith("3.6.")
