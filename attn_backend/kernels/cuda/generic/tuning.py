"""The generic kernel's heuristics: the largest tiles that fit the registers and shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from attn_backend.kernels.cuda.generic.generations import Generation, reserved_bytes, sm_bytes
from attn_backend.kernels.cuda.sm80.decode import decode_rows, has_small_window
from attn_backend.kernels.cuda.variant import Costs
from attn_backend.spec import Card, Problem

_RESIDENT_WARPS = 8  # as many as an SM's registers hold, at 255 a thread
_TILE_REGISTERS = 192  # of those 255; the others hold operands, addresses and the softmax
_DEQUANTISING_COST = 1.4  # of a decode step, as measured with the families forced on an H100


@dataclass(frozen=True, kw_only=True)
class Path:
    """Mirrors `csrc/kernels/generic/layout.cuh`, which asserts that the sizes agree."""

    warps: int
    rows: int
    """Per warp."""
    keys: int
    buffers: int
    shares_keys: bool

    def tile_bytes(self, problem: Problem) -> int:
        key_pitch, value_pitch = 2 * problem.head_size + 16, 2 * problem.value_size + 16
        pitch = key_pitch + value_pitch if self.buffers == 2 else max(key_pitch, value_pitch)
        shared, own = (self.keys * pitch, 0) if self.shares_keys else (0, self.keys * pitch)
        return shared + self.warps * max(self.rows * key_pitch + own, 16 * value_pitch)


@dataclass(frozen=True)
class Tuning:
    decode: Path
    prefill: Path | None
    """None if every request has few queries."""

    @property
    def warps(self) -> int:
        return (self.prefill or self.decode).warps

    def shared_bytes(self, problem: Problem) -> int:
        paths = filter(None, (self.decode, self.prefill))
        return control_bytes(self.warps) + max(path.tile_bytes(problem) for path in paths)


def control_bytes(warps: int) -> int:
    return 440 * warps + 64


class Tuner:
    def __init__(self, generation: Generation, card: Card, problem: Problem) -> None:
        self._generation, self._card, self._problem = generation, card, problem
        self._block_bytes = generation.block_bytes(card)
        # A newer card runs the tiles of the family's own, though it may hold more blocks of them.
        self._home = card
        if card.shared_bytes > generation.shared_bytes:
            capability = divmod(generation.isa, 10)
            self._home = replace(card, capability=capability, shared_bytes=generation.shared_bytes)
        self._sm_bytes = sm_bytes(self._home)

    def tune(self, decode_only_rows: int | None) -> Tuning:
        if decode_only_rows and (
            decode := self._decode(decode_only_rows, (4, 2), self._block_bytes)
        ):
            return Tuning(decode, None)
        prefill = self.prefill()
        # Decode must not take the memory that another block needs.
        blocks = self._resident(prefill) // prefill.warps
        most_bytes = min(self._sm_bytes // blocks - reserved_bytes(self._home), self._block_bytes)
        rows = decode_rows(min(self._problem.group_size, 16))
        warps = [count for count in (8, 4, 2, 1) if count <= prefill.warps]
        spare = control_bytes(prefill.warps)
        decode = self._decode(rows, warps, most_bytes - spare) or self._decode(
            rows, warps, self._block_bytes - spare
        )
        assert decode, "one warp's lowest tile fits any card"
        return Tuning(decode, prefill)

    def blocks_per_sm(self, tuning: Tuning) -> int:
        each = tuning.shared_bytes(self._problem) + reserved_bytes(self._card)
        return min(_RESIDENT_WARPS // tuning.warps, sm_bytes(self._card) // each)

    def prefill(self) -> Path:
        """Two warps to a scheduler hide the softmax. Rows reuse what is read of K and V."""
        most_keys = 64 if has_small_window(self._problem) else 128
        choices = [
            Path(warps=warps, rows=rows, keys=keys, buffers=buffers, shares_keys=True)
            for warps, rows, keys, buffers in itertools.product(
                (4, 8), (16, 32), (16, 32, 64, 128), self._buffers()
            )
            if 4 * warps <= keys <= most_keys
        ]
        return max(
            (path for path in choices if self._fits(path, self._block_bytes)),
            key=lambda path: (
                path.keys >= 32,
                path.rows,
                self._resident(path),
                path.keys,
                -path.warps,
                path.buffers,
            ),
        )

    def _decode(self, rows: int, warps: Iterable[int], most_bytes: int) -> Path | None:
        """As many warps as possible, each with up to 8 KiB in flight."""
        problem = self._problem
        most_keys = max(8192 * 8 // (problem.key_format.bits * problem.head_size), 16)
        rows, buffers = max(rows, self._generation.least_rows), min(self._buffers())
        choices = [
            Path(warps=count, rows=rows, keys=keys, buffers=buffers, shares_keys=False)
            for count, keys in itertools.product(warps, (16, 32, 64))
            if keys <= most_keys
        ]
        return max(
            (path for path in choices if self._fits(path, most_bytes)),
            key=lambda path: (path.warps, self._resident(path) * path.keys, -path.keys),
            default=None,
        )

    def _buffers(self) -> tuple[int, ...]:
        return (2,) if self._generation.copies_async else (1, 2)

    def _bytes(self, path: Path) -> int:
        return control_bytes(path.warps) + path.tile_bytes(self._problem)

    def _resident(self, path: Path) -> int:
        blocks = self._sm_bytes // (self._bytes(path) + reserved_bytes(self._home))
        return min(blocks * path.warps, _RESIDENT_WARPS)

    def _fits(self, path: Path, most_bytes: int) -> bool:
        smallest = path.keys == 16 and path.rows <= 16
        roomy = smallest or self._registers(path) <= _TILE_REGISTERS
        return roomy and self._bytes(path) <= most_bytes

    def _registers(self, path: Path) -> int:
        problem, generation = self._problem, self._generation
        sums = path.rows * problem.value_size // 32
        # Volta repeats the scores of fewer than 32 rows.
        scores = (max(path.rows, 32) if generation.isa == 70 else path.rows) * path.keys // 32
        if generation.copies_async:
            return sums + scores
        row_bytes = problem.key_format.row_bytes(max(problem.head_size, problem.value_size))
        # Each of a row's eight lanes holds its scale.
        tile_bytes = path.keys * (row_bytes + 28 * problem.key_format.scaled)
        staged = tile_bytes // (128 * (path.warps if path.shares_keys else 1))
        return sums + scores + staged + staged // 8  # The last are the copies' addresses.

    def costs(self, tuning: Tuning) -> Costs:
        """Blocks on one SM share its rates."""
        problem, blocks = self._problem, self.blocks_per_sm(tuning)
        byte_ns = blocks / self._generation.bytes_per_ns
        columns = problem.head_size + problem.value_size
        score_ns = 2 * columns * blocks / self._generation.flops_per_ns
        decode, prefill = tuning.decode, tuning.prefill
        # Quantised tiles take the room of 16-bit ones, so no more keys are in flight.
        dequantising = _DEQUANTISING_COST if problem.key_format.quantised else 1
        key_ns = dequantising * max(2 * columns * byte_ns, decode.rows * score_ns)
        partial_row_ns = 4 * problem.value_size * byte_ns
        rows, keys = (prefill.warps * prefill.rows, prefill.keys) if prefill else (0, 0)
        return Costs(
            decode_step_cost=round(decode.warps * decode.keys * key_ns),
            decode_tile_cost=2500,
            decode_merge_cost=1500,
            decode_split_cost=round(decode.rows * partial_row_ns / 2),
            prefill_step_cost=round(rows * keys * score_ns),
            prefill_tile_cost=4000,
            prefill_merge_cost=3000 + round(rows * partial_row_ns),
            prefill_split_cost=round(rows * partial_row_ns / 2),
            prefill_shared_split_cost=round(rows * partial_row_ns / 16),
        )
