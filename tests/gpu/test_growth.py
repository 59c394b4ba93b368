"""At ten times the size, time grows as the work does, and scratch memory at most linearly."""

from functools import partial

import pytest
import torch

from attn_backend import attention
from tests.conftest import IS_WORKER
from tests.targets import TRITON, TUNED, on

MARGIN = 1.5  # A long call runs at a lower clock, and finds less in L2.
# Requests, queries, keys and window at the usual size and at ten times that; and the work's ratio.
GROWTH = {
    "keys": ((1, 1, 100_000, -1), (1, 1, 1_000_000, -1), 10),
    "requests": ((400, 1, 1024, -1), (4000, 1, 1024, -1), 10),
    "prompt": ((1, 4096, 4096, -1), (1, 40_960, 40_960, -1), 100),
    "windowed-prompt": ((1, 8192, 8192, 1023), (1, 81_920, 81_920, 1023), 11),
}


def milliseconds(call):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def cost(target, requests, queries, keys, window):
    """The time of a call, planning included, and the bytes that it allocates."""
    normal = partial(torch.randn, dtype=target.half, device=target.device)
    q, out = normal(2, requests, queries, 8, 128)
    k, v = normal(2, requests, keys, 2, 128)
    call = partial(attention, q, k, v, window_size=(window, 0), out=out, kernel=target.family)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    scratch = torch.cuda.max_memory_allocated() - before
    replay = target.record(call)
    return min(milliseconds(replay) for _ in range(3)), scratch


@on([*TUNED, TRITON])
@pytest.mark.skipif(IS_WORKER, reason="needs the card to itself; run it without -n")
@pytest.mark.parametrize("growing", GROWTH)
def test_cost_follows_the_work(target, growing):
    usual, larger, work = GROWTH[growing]
    (time, scratch), (large_time, large_scratch) = cost(target, *usual), cost(target, *larger)
    print(f"\n{time:.3f} to {large_time:.3f} ms, {scratch:,} to {large_scratch:,} bytes")
    assert large_time <= MARGIN * work * time
    assert large_scratch <= 10 * scratch
