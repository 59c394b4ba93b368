"""What sm_90's kernels are built for, and the part of their configuration that wgmma needs."""

from __future__ import annotations

from attn_backend.kernels.cuda.variant import Target

ARCH = "sm_90a"
TARGET = Target(ARCH, 90)


def wgmma_widths(widths: set[int]) -> str:
    """Spell out the operand lists that `ptx/wgmma.cuh` needs."""
    calls = []
    for width in sorted(widths):
        count = width // 2
        accumulators = ", ".join(f"%{i}" for i in range(count))
        others = ", ".join(f'"%{count + i}"' for i in range(6))
        bindings = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        calls.append(f'WGMMA_WIDTH({width}, "{{{accumulators}}}", {others}, {bindings})')
    return f"#define WGMMA_WIDTHS {' '.join(calls)}\n"
