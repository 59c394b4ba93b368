"""Rows of codes that are followed by their own scale."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attn_backend.kernels.pytorch.kv.rotation import rotate
from attn_backend.kv import SCALE_BYTES, SMALLEST_SCALE, CacheFormat


@dataclass(frozen=True)
class ScaledRows:
    format: CacheFormat

    def load(self, tensor: torch.Tensor, index: tuple[torch.Tensor, ...]) -> torch.Tensor:
        rows = tensor[index]
        codes, word = rows[..., :-SCALE_BYTES], rows[..., -SCALE_BYTES:].contiguous()
        if self.format.bits == 8:
            return codes.view(self.format.dtype).float() * word.view(torch.float32)
        bits = word.view(torch.int32)
        zero, scale = bits & 15, bits & ~15
        if self.format.groups == 2:
            halves = word.view(torch.int16).int()
            zero, scale = halves & 15, (halves & 0xFFF0) << 15
        codes = self._grouped(torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2))
        values = (codes - zero[..., None, :, None]) * scale.view(torch.float32)[..., None, :, None]
        return values.flatten(-3)

    def store(
        self,
        cache: torch.Tensor,
        index: tuple[torch.Tensor, ...],
        tokens: torch.Tensor,
        descale: torch.Tensor | None,
    ) -> None:
        rows = rotate(tokens.float()) if self.format.rotated else tokens.float()
        parts = self._bytes(rows) if self.format.bits == 8 else self._nibbles(rows)
        cache[index] = torch.cat([x.contiguous().view(torch.uint8) for x in parts], dim=-1)

    def _bytes(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        largest = self.format.largest
        scale = (rows.abs().amax(-1, keepdim=True) * (1 / largest)).clamp(min=SMALLEST_SCALE)
        codes = (rows * scale.reciprocal()).clamp(-largest, largest)
        codes = codes if self.format.dtype.is_floating_point else codes.round()
        return codes.to(self.format.dtype), scale

    def _nibbles(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The range always includes zero, which must have a code."""
        rows = self._grouped(rows)
        low, high = rows.amin((-3, -1), True).clamp(max=0), rows.amax((-3, -1), True).clamp(min=0)
        bits = ((high - low) * (1 / 15)).clamp(min=SMALLEST_SCALE).view(torch.int32)
        if self.format.groups == 2:
            bits = bits.clamp(max=0x7FC00000) + 0x40000 & 0x7FF80000
        inverse = bits.view(torch.float32).reciprocal()
        zero = (-low * inverse).round().clamp(max=15)
        codes = ((rows * inverse).round() + zero).clamp(0, 15).to(torch.uint8).flatten(-3)
        word = bits & ~15 | zero.int() & 15
        if self.format.groups == 2:
            word = (bits >> 15 | zero.int() & 15).to(torch.int16)
        return codes[..., ::2] | codes[..., 1::2] << 4, word.flatten(-3)

    def _grouped(self, rows: torch.Tensor) -> torch.Tensor:
        """As [..., eights, groups, columns]."""
        return rows.unflatten(-1, (-1, self.format.groups, 8 // self.format.groups))
