"""`hopper`'s backward kernels compile with no GPU, and their main loops are as they were meant."""

import re

import pytest

from attn_backend.jit import compiler
from attn_backend.jit.source import Source
from attn_backend.kernels.cuda.sm90 import backward, backward_tuning
from attn_backend.kernels.cuda.sm90.target import ARCH
from tests.cards import CARDS
from tests.compile.binaries import compiled, disassembly, spilled_bytes
from tests.training.test_fused_backward import problem

SAMPLE = [(128, 0.0, True), (64, 0.0, False)]
EVERY = [
    (d, cap, ordered) for d in (64, 80, 128) for cap in (0.0, 30.0) for ordered in (True, False)
]


@pytest.mark.parametrize(
    ("head_size", "softcap", "deterministic"),
    [pytest.param(*x, marks=() if x in SAMPLE else pytest.mark.exhaustive) for x in EVERY],
)
def test_they_fit_and_spill_nothing(head_size, softcap, deterministic):
    launches = backward_tuning.launches(problem(head_size, softcap=softcap), deterministic)
    for name, (source, _, shared_bytes) in launches.items():
        assert shared_bytes <= CARDS["sm_90"].shared_bytes
        # Softcap beside unordered sums is a few registers short.
        assert spilled_bytes(source, ARCH) <= (16 if softcap and not deterministic else 0), name
        assert not compiled(source, ARCH).slowdown, name
        if name in ("keys", "queries") and not softcap:
            # Exponentials run beside the second product.
            code = disassembly(source, ARCH)
            between = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR", code, re.DOTALL)[1]
            assert between.count("MUFU.EX2") >= 16, name


def test_the_launcher_knows_the_sizes_of_their_records(monkeypatch):
    probe = f"""#include "kernels/sm90/backward/sinks.cu"
        #include "kernels/sm90/backward/statistics.cuh"
        static_assert(kThreads == {backward_tuning.SINK_THREADS});
        static_assert(sizeof(HeldTile) == {backward.TILE_BYTES});
        static_assert(sizeof(RowStatistics) == {backward.STATISTICS_BYTES});
        static_assert(sizeof(BackwardParams) == {backward._parameters().size});
        static_assert(kHeldRows == {backward_tuning.HELD_ROWS});
        static_assert(kSortedTogether == {backward_tuning.ROW_THREADS});"""
    files = {**compiler.files(), "kernels/probe.cu": probe}
    monkeypatch.setattr(compiler, "files", lambda: files)
    config = backward_tuning.launches(problem(64), True)["rows"].source.config
    assert compiler.compile_source(Source("probe", config), ARCH).cubin
