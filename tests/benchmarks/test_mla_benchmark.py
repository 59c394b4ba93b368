"""The kernel benchmark's MLA cases, on tiny lengths and the CPU."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attn_backend import reference
from benchmarks import inputs, kernels
from benchmarks.cases import Request
from benchmarks.limit import limit_us
from benchmarks.mla import mla
from benchmarks.results import load

CASES = {case.name: case for case in mla()}


def tiny(case):
    queries = min(case.longest_query, 11)
    return replace(case, requests=(Request(queries, 70), Request(queries, 23)))


def fa3_stand_in(q, k, v, *, out, q_v=None, **options):
    if q_v is not None:
        q, k = torch.cat([q_v, q], dim=-1), torch.cat([v, k], dim=-1)
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "softmax_scale", "causal")
    out.copy_(reference.attention(q, k, v, **{name: options.get(name) for name in names})[0])


def flashmla_stand_in(q, cache, table, lengths, size, schedule, *, out, **options):
    paging = {"block_table": table, "seqused_k": lengths}
    edges = torch.arange(len(q) + 1) * q.shape[1]
    rows = q.flatten(0, 1), cache, cache[..., :size]
    out.flatten(0, 1).copy_(reference.attention(*rows, cu_seqlens_q=edges, **paging, **options)[0])


@pytest.fixture
def stand_in_peers(monkeypatch):
    flash = SimpleNamespace(flash_attn_varlen_func=fa3_stand_in, get_scheduler_metadata=dict)
    latent = SimpleNamespace(
        flash_mla_with_kvcache=flashmla_stand_in, get_mla_metadata=lambda: (None, None)
    )
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", flash)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops.flashmla", latent)


@pytest.mark.usefixtures("stand_in_peers")
def test_each_form_reaches_its_own_peers_and_passes_the_check(monkeypatch, tmp_path, capsys):
    names = ["mla-12/extend-70-of-11008/fp8", "mla-16/prefill-1x8k/fp8", "mla-16/decode-64x4k/bf16"]
    monkeypatch.setattr(inputs, "MOST_SETS", 2)
    suite = replace(kernels.SUITES["mla"], cases=lambda: [tiny(CASES[name]) for name in names])
    monkeypatch.setitem(kernels.SUITES, "mla", suite)
    path = tmp_path / "mla.json"
    assert kernels.main(["--mla", "--device", "cpu", "--out", str(path)]) == 0
    assert "FlashMLA" in capsys.readouterr().out

    chunk, prompt, decode = (load(path)["cases"][name]["contenders"] for name in names)
    assert chunk.keys() == prompt.keys() == {"ours", "fa3"}
    assert decode.keys() == {"ours", "fa3", "flashmla"}
    tried = [prompt["fa3"], *prompt["fa3"]["other_settings"]]
    assert {entry["setting"].split(",")[0] for entry in tried} == {"fp8", "bf16"}


def test_limits_count_a_latent_row_once_and_both_head_sizes():
    moved = 2 * (32768 * 576 + 16 * (576 + 512))
    assert limit_us(CASES["mla-16/decode-1x32k/bf16"]) == pytest.approx(1.4 + moved / 3.35e6)
    operations = 16 * (192 + 128) * 8192 * 8193
    assert limit_us(CASES["mla-16/prefill-1x8k/bf16"]) == pytest.approx(1.4 + operations / 798e6)
