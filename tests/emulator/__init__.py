"""Run the kernels of `attn_backend/csrc` on the CPU, through their own launchers.

    from tests.emulator import emulating

    with emulating("sm_70", multiprocessors=5, seed=0):
        attn_backend.attention(q, k, v, kernel="volta")  # CPU tensors

The card is a `Card` or a name in `tests.cards`. The seed picks the order of blocks, warps and
lanes. A kernel that traps, hangs or breaks a rule raises `KernelFault`, which names the line.
To add a PTX instruction, see `instructions.py`. docs/testing.md says what is checked.
"""

import pytest

from tests.emulator.build import BuildError, unavailable
from tests.emulator.hooks import emulating
from tests.emulator.program import KernelFault, Program

__all__ = ["BuildError", "KernelFault", "Program", "emulating", "needs_emulator"]

needs_emulator = pytest.mark.skipif(unavailable() is not None, reason=unavailable() or "")
