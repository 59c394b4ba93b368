"""The views and batches that MLA's integration hands to a plan."""

import pytest
import torch

from attn_backend import Batch, Limits, Plan, Problem, Scoring, reference, write_cache
from attn_backend.spec import FP8
from tests.targets import TORCH, TRITON, interpreted, on

on_general_families = on([TORCH, TRITON, interpreted("sm_90")])
BF16 = torch.bfloat16


def assert_attends(target, q, k, v, lengths, *, window, descale=None):
    problem = Problem(
        q_heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_size=k.shape[-1],
        value_size=v.shape[-1],
        q_dtype=q.dtype,
        kv_dtype=k.dtype,
        out_dtype=BF16,
        page_size=k.shape[1] if "block_table" in lengths else None,
        window=window,
    )
    lengths = {name: target.ints(values) for name, values in lengths.items()}
    factors = {"softmax_scale": 0.1, "k_descale": descale, "v_descale": descale}
    requests = len(lengths["seqused_k"])
    plan = Plan(problem, Limits(requests=4, tokens=16), target.device, kernel=target.family)
    plan.update(Batch(requests=requests, **lengths))
    out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=BF16)
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    plan.run(q, k, v, Scoring(**factors), out=out, lse=lse)
    exact = reference.attention(q, k, v, **lengths, **factors, window_size=window)
    torch.testing.assert_close((out.double(), lse.double()), exact, atol=0.03, rtol=0)


@on_general_families
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_latent_rows_are_written_in_two_parts_and_read_as_both_k_and_v(target, dtype):
    torch.manual_seed(0)
    rows, q = (torch.randn(*shape, 576).to(target.device, BF16) for shape in ((32, 1), (4, 4)))
    cache = rows.new_zeros(2, 16, 1, 576, dtype=dtype)
    descale = target.floats(0.25) if dtype == FP8 else None
    write_cache(
        *rows.split([512, 64], dim=-1),
        *cache.split([512, 64], dim=-1),
        torch.arange(32, device=target.device),
        k_descale=descale,
        v_descale=descale,
        kernel=target.family,
    )
    stored = rows if descale is None else (rows / descale).to(dtype)
    assert cache.flatten(0, 1).float().equal(stored.float())
    lengths = {"cu_seqlens_q": [0, 3, 4], "seqused_k": [13, 5], "block_table": [[1], [0]]}
    assert_attends(target, q, cache, cache[..., :512], lengths, window=(-1, 0), descale=descale)


@on_general_families
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_a_chunk_of_context_has_part_filled_pages_and_idle_requests(target, dtype):
    torch.manual_seed(0)
    q, k, projected = (
        torch.randn(tokens, 2, size).to(target.device, dtype)
        for tokens, size in ((9, 192), (48, 192), (48, 256))
    )
    lengths = {
        "cu_seqlens_q": [0, 0, 4, 6, 9],
        "cu_seqlens_k": [0, 0, 32, 32, 48],
        "seqused_k": [0, 19, 0, 16],
    }
    assert_attends(target, q, k, projected[..., 128:], lengths, window=(-1, -1))
