"""The kernel benchmark's MLA cases, on tiny lengths and the CPU."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attn_backend import reference
from benchmarks import indexer, inputs, kernels
from benchmarks.cases import Request
from benchmarks.limit import limit_us
from benchmarks.mla import mla, sparse
from benchmarks.results import load

CASES = {case.name: case for case in mla() + sparse()}


def tiny(case):
    queries = min(case.longest_query, 11)
    layer = replace(case.layer, top_k=case.layer.top_k and 9)
    return replace(case, layer=layer, requests=(Request(queries, 70), Request(queries, 23)))


def fa3_stand_in(q, k, v, *, out, q_v=None, **options):
    if q_v is not None:
        q, k = torch.cat([q_v, q], dim=-1), torch.cat([v, k], dim=-1)
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "softmax_scale", "causal")
    out.copy_(reference.attention(q, k, v, **{name: options.get(name) for name in names})[0])


def flashmla_stand_in(q, cache, table, lengths, size, _, *, out, is_fp8_kvcache=False, **options):
    if is_fp8_kvcache:
        assert q.shape[2] % 64 == 0 and cache.stride(1) == cache.stride(2) == 656
        values, options["indices"] = cache, options["indices"][:, 0]
        options["kv_format"] = "fp8_ds_mla"
    else:
        values, edges = cache[..., :size], torch.arange(len(q) + 1) * q.shape[1]
        options |= {"block_table": table, "seqused_k": lengths, "cu_seqlens_q": edges}
    out.flatten(0, 1).copy_(reference.attention(q.flatten(0, 1), cache, values, **options)[0])


def flashmla_fp8_stand_in(q, *arguments, descale_q, descale_k, **options):
    out = torch.empty(*q.shape[:3], 512, dtype=torch.bfloat16)
    flashmla_stand_in(q, *arguments[:-1], out=out, **options)
    return out, None


def flashmla_sparse_stand_in(q, rows, indices, scale, size, *, out):
    keys = rows[indices[:, 0].long()]
    out.copy_(reference.attention(q[:, None], keys, keys[..., :size], softmax_scale=scale)[0][:, 0])


@pytest.fixture
def stand_in_peers(monkeypatch):
    flash = SimpleNamespace(flash_attn_varlen_func=fa3_stand_in, get_scheduler_metadata=dict)
    latent = SimpleNamespace(
        flash_mla_with_kvcache=flashmla_stand_in,
        flash_mla_with_kvcache_fp8=flashmla_fp8_stand_in,
        flash_mla_sparse_fwd=flashmla_sparse_stand_in,
        get_mla_metadata=lambda: (None, None),
        get_mla_metadata_dense_fp8=lambda *shape: (None, None),
    )
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", flash)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops.flashmla", latent)


@pytest.mark.usefixtures("stand_in_peers")
def test_each_form_reaches_its_own_peers_and_passes_the_check(monkeypatch, tmp_path, capsys):
    names = ["mla-12/extend-70-of-11008/fp8", "mla-16/prefill-1x8k/fp8", "mla-16/decode-64x4k/bf16"]
    others = {
        "mla-16/verify-3-64x4k/fp8": {"ours", "flashmla"},
        "mla-16/decode-64x4k/fp8_e4m3": {"ours"},
        "sparse-16/decode-16/fp8_ds_mla": {"ours", "flashmla"},
        "sparse-16/prefill-4k-of-32k/bf16": {"ours", "fa3", "flashmla"},
    }
    monkeypatch.setattr(inputs, "MOST_SETS", 2)
    suite = replace(
        kernels.SUITES["mla"], cases=lambda: [tiny(CASES[n]) for n in (*names, *others)]
    )
    monkeypatch.setitem(kernels.SUITES, "mla", suite)
    path = tmp_path / "mla.json"
    assert kernels.main(["--mla", "--device", "cpu", "--out", str(path)]) == 0
    assert "FlashMLA" in capsys.readouterr().out

    assert {name: load(path)["cases"][name]["contenders"].keys() for name in others} == others
    chunk, prompt, decode = (load(path)["cases"][name]["contenders"] for name in names)
    assert chunk.keys() == prompt.keys() == {"ours", "fa3"}
    assert decode.keys() == {"ours", "fa3", "flashmla"}
    tried = [prompt["fa3"], *prompt["fa3"]["other_settings"]]
    assert {entry["setting"].split(",")[0] for entry in tried} == {"fp8", "bf16"}


def test_limits_count_a_latent_row_once_and_both_head_sizes():
    moved = 2 * (32768 * 576 + 16 * (576 + 512))
    assert limit_us(CASES["mla-16/decode-1x32k/bf16"]) == pytest.approx(1.4 + moved / 3.35e6)
    on_h200 = limit_us(CASES["mla-16/decode-1x32k/bf16"], "NVIDIA H200")
    assert on_h200 == pytest.approx(1.4 + moved / 4.8e6)
    operations = 16 * (192 + 128) * 8192 * 8193
    assert limit_us(CASES["mla-16/prefill-1x8k/bf16"]) == pytest.approx(1.4 + operations / 798e6)


def test_a_sparse_query_picks_distinct_keys_up_to_its_own():
    built = inputs.build_inputs(tiny(CASES["sparse-16/prefill-4k-of-32k/bf16"]), "cpu", sets=1)
    first_page, picks = built.block_table[1, 0], built.indices[11:]
    assert (picks // 64 == first_page).all() and (picks.sort().values.diff() > 0).all()
    assert (picks % 64 <= torch.arange(12, 23)[:, None]).all()
    assert limit_us(CASES["sparse-64/prefill-4k-of-32k/bf16"]) == pytest.approx(1465, abs=1)


@pytest.mark.parametrize("sound", [True, False])
def test_the_indexers_time_counts_only_with_the_right_picks(sound, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(inputs, "MOST_SETS", 2)
    monkeypatch.setattr(indexer, "BATCHES", [(2, 2, 128)])
    monkeypatch.setattr(indexer, "TOP_K", 16)
    if not sound:
        monkeypatch.setattr(
            "attn_backend.kernels.pytorch.indexer.TorchIndexer.pick", lambda *_: None
        )
    status = indexer.main(["--device", "cpu", "--out", str(tmp_path / "indexer.json")])
    assert (status == 0) == ("FAILED" not in capsys.readouterr().out) == sound
