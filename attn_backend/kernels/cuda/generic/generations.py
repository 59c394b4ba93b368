"""What sets the four families apart."""

from __future__ import annotations

from dataclasses import dataclass

from attn_backend.kernels.cuda.variant import Target
from attn_backend.spec import Card


@dataclass(frozen=True, kw_only=True)
class Generation:
    """On a newer card than its own, a family keeps its own instructions and tiles."""

    name: str
    isa: int
    shared_bytes: int
    """The most that a block can have on any of its cards."""
    takes_bfloat16: bool
    least_rows: int
    """Of one warp's products."""
    flops_per_ns: int
    """About what attention can reach on one SM. Only its ratio to `bytes_per_ns` matters."""
    bytes_per_ns: int
    """What one SM can draw when the others leave the memory to it."""

    @property
    def copies_async(self) -> bool:
        return self.isa >= 80

    @property
    def has_tensor_cores(self) -> bool:
        return self.isa >= 70

    def target(self, card: Card) -> Target:
        major, minor = card.capability
        number = 10 * major + minor
        # Ada and Blackwell are this family's own cards, and add FP8 instructions and early starts.
        own = self.isa == 80 and (number == 89 or number >= 100)
        return Target(f"sm_{number}", number if own else self.isa)

    def block_bytes(self, card: Card) -> int:
        return min(self.shared_bytes, card.shared_bytes)


def sm_bytes(card: Card) -> int:
    """The shared memory of one SM."""
    if card.capability < (7, 0):
        return (96 if card.capability == (6, 1) else 64) * 1024
    return card.shared_bytes + reserved_bytes(card)


def reserved_bytes(card: Card) -> int:
    """What the system takes of it for each block."""
    return 1024 if card.capability >= (8, 0) else 0


# The rates follow the makers' data sheets for the A100, T4, V100 and P100. None is measured.
AMPERE = Generation(
    name="ampere", isa=80, shared_bytes=163 * 1024, takes_bfloat16=True, least_rows=16,
    flops_per_ns=1900, bytes_per_ns=35,
)  # fmt: skip
TURING = Generation(
    name="turing", isa=75, shared_bytes=64 * 1024, takes_bfloat16=False, least_rows=16,
    flops_per_ns=700, bytes_per_ns=16,
)  # fmt: skip
VOLTA = Generation(
    name="volta", isa=70, shared_bytes=96 * 1024, takes_bfloat16=False, least_rows=8,
    flops_per_ns=700, bytes_per_ns=20,
)  # fmt: skip
PASCAL = Generation(
    name="pascal", isa=60, shared_bytes=48 * 1024, takes_bfloat16=True, least_rows=8,
    flops_per_ns=110, bytes_per_ns=16,
)  # fmt: skip
