"""Instructions that no kernel has confirmed on a card, against a second account of each."""

import itertools

import pytest
import torch

from attn_backend.spec import FP8
from tests.emulator import needs_emulator
from tests.emulator.small_kernels import run

pytestmark = needs_emulator

LANES = torch.arange(32)


def small_integers(*shape):
    """Their products and sums are exact in any order."""
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def apply(instruction, *operands, results):
    """Give each lane its row of `operands`, a vector of 32-bit registers from each."""
    counts = [results, *(x[0].nbytes // 4 for x in operands)]
    numbers = itertools.count()
    vectors = ("{" + ", ".join(f"%{next(numbers)}" for _ in range(n)) + "}" for n in counts)
    sources = sum(counts[1:])
    outputs = ", ".join(f'"=r"(out[{results} * t + {i}])' for i in range(results))
    inputs = ", ".join(f'"r"(in[{sources} * t + {i}])' for i in range(sources))
    body = f'asm("{instruction} {", ".join(vectors)};" : {outputs} : {inputs});'
    data = torch.cat([x.contiguous().view(torch.int32) for x in operands], dim=1)
    return run(body, data, results=32 * results).view(32, results)


def strided(sizes, strides):
    """The offset of each index, with the first axis moving fastest."""
    places = itertools.product(*map(range, reversed(sizes)))
    return (torch.tensor(list(places)) * torch.tensor(strides[::-1])).sum(1)


@pytest.mark.parametrize("b_order", ["row", "col"])
@pytest.mark.parametrize("a_order", ["row", "col"])
def test_m8n8k4_multiplies_in_each_pair_of_quads(a_order, b_order):
    """The emulator follows the PTX ISA's formulas, and these strides are CUTLASS's."""
    along_depth = strided([8], [1])[:, None] + strided([4], [8])
    across_depth = strided([4, 2], [8, 4])[:, None] + strided([4], [1])
    results = strided([2, 2, 2], [1, 16, 4])[:, None] + strided([2, 2, 2], [8, 2, 32])
    product, thread = LANES % 16 // 4, LANES % 4 + LANES // 16 * 4

    def fragments(matrices, offsets):
        return matrices.mT.flatten(1)[product[:, None], offsets[thread]]

    a, b = small_integers(2, 4, 8, 4)
    c = small_integers(4, 8, 8)
    d = apply(
        f"mma.sync.aligned.m8n8k4.{a_order}.{b_order}.f32.f16.f16.f32",
        fragments(a, along_depth if a_order == "row" else across_depth).half(),
        fragments(b, along_depth if b_order == "col" else across_depth).half(),
        fragments(c, results),
        results=8,
    )
    assert d.view(torch.float32).equal(fragments(a @ b.mT + c, results))


def test_m16n8k8_is_the_first_half_of_m16n8k16():
    a, b, c = small_integers(32, 8).half(), small_integers(32, 4).half(), small_integers(32, 4) * 3
    a[:, 4:] = 0
    name = "mma.sync.aligned.m16n8k{}.row.col.f32.f16.f16.f32"
    short = apply(name.format(8), a[:, :4], b[:, :2], c, results=4).view(torch.float32)
    assert short.equal(apply(name.format(16), a, b, c, results=4).view(torch.float32))
    assert not short.equal(c)


@pytest.mark.parametrize(("count", "order"), [(1, ""), (2, ".trans"), (4, "")])
def test_ldmatrix_gives_each_quad_a_row(count, order):
    matrices = torch.arange(256, dtype=torch.int16).view(4, 8, 8)
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"=r"(out[{32 * i} + t])' for i in range(count))
    body = f"""((uint4*)words)[31 - t] = ((uint4*)in)[t];
        __syncwarp();
        asm("ldmatrix.sync.aligned.m8n8.x{count}{order}.shared.b16 {{{registers}}}, [%{count}];"
            : {outputs} : "r"(base + 16 * (31 - t)));"""
    loaded = run(body, matrices, results=32 * count).view(torch.int16).view(count, 8, 8)
    assert loaded.equal((matrices.mT if order else matrices)[:count])


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float16, "f16x2"), (torch.bfloat16, "bf16x2")], ids=["f16", "bf16"]
)
def test_paired_arithmetic_rounds_as_pytorch_does(dtype, name):
    a, b, c = torch.randn(3, 32, 2, generator=torch.Generator().manual_seed(0)).to(dtype)
    body = f"""asm("mul.rn.{name} %0, %3, %4; add.{name} %1, %3, %4; fma.rn.{name} %2, %3, %4, %5;"
        : "=r"(out[t]), "=r"(out[32 + t]), "=r"(out[64 + t])
        : "r"(in[t]), "r"(in[32 + t]), "r"(in[64 + t]));"""
    results = run(body, torch.stack([a, b, c]), results=96).view(dtype).view(3, 32, 2)
    fused = (a.double() * b.double() + c.double()).to(dtype)
    assert results.equal(torch.stack([a * b, a + b, fused]))


def test_narrowing_rounds_as_pytorch_does():
    """Floats with twelve bits of fraction include the ties of all three formats."""
    values = (torch.arange(100 << 12, 136 << 12, dtype=torch.int32) << 11).view(torch.float32)
    values = torch.stack([values, -values], dim=1).clamp(-448, 448)
    count = len(values)
    body = f"""for (int i = t; i < {count}; i += 32) {{
          const float2 pair = ((float2*)in)[i];
          out[i] = ptx::from_float<f16>(pair.x) | ptx::from_float<f16>(pair.y) << 16;
          out[{count} + i] = ptx::pack<bf16>(pair.x, pair.y);
          out[{2 * count} + i] = ptx::unpack_e4m3<f16>(ptx::pack_e4m3(pair.x, pair.y)).x;
        }}"""
    halves, bfloats, eighths = run(body, values, results=3 * count).view(3, count, 1)
    assert halves.view(torch.float16).equal(values.half())
    assert bfloats.view(torch.bfloat16).equal(values.bfloat16())
    assert eighths.view(torch.float16).equal(values.to(FP8).half())


def test_lanes_exchange_and_vote():
    body = """const u32 results[] = {
          __shfl_sync(~0u, t, 11, 8),     __shfl_up_sync(~0u, t, 3, 8),
          __shfl_down_sync(~0u, t, 3, 8), __ballot_sync(~0u, t % 3 < 1),
          u32(__all_sync(~0u, t < 31)),   __match_any_sync(~0u, t / 8),
          u32(__syncthreads_or(t == 9)),  __shfl_xor_sync(t < 16 ? 0xffff : 0xffff0000, t, 5)};
        for (int i = 0; i < 8; ++i) out[8 * t + i] = results[i];"""
    results = run(body, LANES, results=256).view(32, 8).view(torch.uint32)
    for t, own in enumerate(results.tolist()):
        up, down = t - 3 * (t % 8 >= 3), t + 3 * (t % 8 < 5)
        assert own == [t // 8 * 8 + 3, up, down, 0x49249249, 0, 0xFF << t // 8 * 8, 1, t ^ 5]


def test_lop3_takes_its_table_from_the_three_masks():
    a, b, c = data = torch.randint(2**31, (3, 32), generator=torch.Generator().manual_seed(0)).int()
    body = """asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(out[t])
        : "r"(in[t]), "r"(in[32 + t]), "r"(in[64 + t]), "n"(0xf0 & ~0xcc | 0xaa));"""
    assert run(body, data).equal(a & ~b | c)
