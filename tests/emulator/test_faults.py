"""The emulator catches the faults that it is there for, and passes the same kernels once mended."""

import pytest
import torch

from tests.emulator import BuildError, KernelFault, needs_emulator
from tests.emulator.small_kernels import run

pytestmark = needs_emulator

THREADS = 128
DATA = torch.arange(1, 1 + 4 * THREADS, dtype=torch.int32)
SEEDS = range(4)

# A kernel that copies the first words of `in` to `out`, and the statement that it cannot lack.
RACES = {
    "block_barrier": ("words[t ^ 32] = in[t ^ 32]; SYNC; out[t] = words[t];", "__syncthreads()"),
    "warp_barrier": ("words[t ^ 1] = in[t ^ 1]; SYNC; out[t] = words[t];", "__syncwarp()"),
    "barrier_before_reuse": (
        "words[t ^ 32] = in[t ^ 32]; __syncthreads(); out[t] = words[t]; SYNC; words[t ^ 32] = 0;",
        "__syncthreads()",
    ),
    "wait_for_copies": (
        """words[4 * t] = in[t];
        ptx::copy_async_or_zero(base + 16 * t, in + t / 4 * 4, true);
        ptx::commit_copies();
        ptx::wait_for_copies<1>();
        SYNC;
        out[t] = words[4 * t + t % 4];""",
        "ptx::wait_for_copies<0>()",
    ),
    "mbarrier_wait": (
        """if (t == 0) ptx::mbarrier_init(base + 512, 128);
        __syncthreads();
        words[t ^ 32] = in[t ^ 32];
        ptx::mbarrier_arrive(base + 512);
        SYNC;
        out[t] = words[t];""",
        "ptx::mbarrier_wait(base + 512, 0)",
    ),
    "static_shared_is_not_zero": (
        "__shared__ u32 sums[128]; SYNC; out[t] = sums[t] += in[t];",
        "sums[t] = 0",
    ),
    "dynamic_shared_is_not_zero": ("SYNC; out[t] = words[t] += in[t];", "words[t] = 0"),
}

FAULTS = {
    "shared_address": ("ptx::shared_at<u32>(base + 1540 + 4 * t) = 0;", "offset 2048 is out of"),
    "shared_pointer": ("words[385 + t] = 0;", "out of bounds"),
    "global_load": ("out[t] = ptx::load(in + 385 + t);", "no tensor holds it"),
    "global_copy": ("ptx::copy_async_or_zero(base, in + 512, true);", "no tensor holds it"),
    "register_array": ("u32 own[4] = {}; out[t] = own[in[3]];", "index 4 is out of bounds"),
    "vector_load": ("out[t] = ptx::load((uint4*)(in + 2)).x;", "not aligned to 16"),
    "vector_store": ("*(uint2*)(out + in[0]) = {};", "not aligned"),
    "matrix_row": ("ptx::load_matrices_transposed(base + 8 * (t % 32));", "not aligned to 16"),
    "wide_shift": ("out[t] = 1 << in[31];", "shift by 32"),
    "diverged_warp": (
        "out[t] = t % 2 ? ptx::load_matrices_transposed(base).x\n"
        "               : ptx::load_matrices_transposed(base + 16).y;",
        "diverged",
    ),
    "exited_lane": ("if (t != 3) ptx::load_matrices_transposed(base);", "needs a whole warp"),
    "barrier_deadlock": ("ptx::barrier_sync(1 + t / 64, 128);", "deadlock"),
    "mbarrier_deadlock": (
        "if (t == 0) ptx::mbarrier_init(base, 1), ptx::mbarrier_wait(base, 0);",
        "deadlock",
    ),
    "endless_loop": ("while (ptx::load(in)) {}", "still running"),
    "trap": ("if (t == 77) __trap();", "trap\n  in thread 77 of block 0"),
}


def copies_rightly(body, seed):
    return run(body, DATA, threads=THREADS, shared_bytes=2048, seed=seed).equal(DATA[:THREADS])


@pytest.mark.parametrize("name", RACES)
def test_a_missing_statement_spoils_the_result(name):
    body, statement = RACES[name]
    assert all(copies_rightly(body.replace("SYNC", statement), seed) for seed in SEEDS)
    assert not any(copies_rightly(body.replace("SYNC", ""), seed) for seed in SEEDS)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_raises_and_names_its_line(name):
    body, cause = FAULTS[name]
    with pytest.raises(KernelFault, match=f"(?s){cause}.*body:1"):
        run(body, DATA, threads=THREADS, shared_bytes=2048, seconds=1)


def test_the_seed_alone_orders_the_blocks():
    def order(seed):
        body = "out[ptx::increment(in, 7)] = blockIdx.x;"
        counter = torch.zeros(1, dtype=torch.int32)
        return tuple(run(body, counter, threads=1, blocks=8, results=8, seed=seed).tolist())

    assert sorted(order(0)) == list(range(8))
    assert order(0) == order(0)
    assert len({order(seed) for seed in SEEDS}) == len(SEEDS)


def test_an_unknown_instruction_is_named():
    with pytest.raises(BuildError, match=r"body:2: .* brev\.b32"):
        run('\nasm("brev.b32 %0, %0;" : "+r"(out[t]));', DATA)
