"""The RoPE kernel that vLLM's models get turns q and k as their own does."""

import pytest
import torch

from attn_backend.kernels.cuda import rope
from attn_backend.kernels.selection import cuda_target
from tests.targets import TUNED, emulated, on

pytestmark = on([emulated("hopper", "sm_90"), *(t for t in TUNED if t.family == "hopper")])


@pytest.mark.parametrize(
    ("dtype", "table_dtype", "head_size", "q_heads", "kv_heads"),
    [
        (torch.bfloat16, torch.float32, 64, 8, 1),
        (torch.bfloat16, torch.bfloat16, 128, 64, 8),
        (torch.float16, torch.float16, 80, 3, 3),
    ],
)
def test_each_pair_turns_by_its_positions_angle(
    target, dtype, table_dtype, head_size, q_heads, kv_heads
):
    torch.manual_seed(0)
    sizes = [heads * head_size for heads in (q_heads, kv_heads, kv_heads)]
    q, k, _ = torch.randn(5, sum(sizes)).to(target.device, dtype).split(sizes, dim=1)
    angles = 7 * torch.rand(40, head_size // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(target.device, table_dtype)
    positions = torch.tensor([3, 0, 39, 3, 17], device=target.device)

    results = rope.rotate(cuda_target(target.device), positions, q, k, table)

    turns = torch.complex(*table[positions, None].double().chunk(2, dim=-1))
    for given, result in zip((q, k), results, strict=True):
        exact = turns * torch.complex(*given.view(5, -1, head_size).double().chunk(2, dim=-1))
        exact = torch.cat([exact.real, exact.imag], dim=-1).flatten(1)
        torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-6)
