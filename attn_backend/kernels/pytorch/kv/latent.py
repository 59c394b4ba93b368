"""Rows of `fp8_ds_mla`."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attn_backend.kv import (
    FP8_E4M3,
    GROUP_COLUMNS,
    LATENT_COLUMNS,
    ROPE_COLUMNS,
    SMALLEST_GROUP_SCALE,
    LatentFormat,
)


@dataclass(frozen=True)
class LatentRows:
    format: LatentFormat

    def load(self, tensor: torch.Tensor, index: tuple[torch.Tensor, ...]) -> torch.Tensor:
        codes, scales, rope = tensor[index].tensor_split([LATENT_COLUMNS, -2 * ROPE_COLUMNS], -1)
        groups = codes.view(self.format.dtype).float().unflatten(-1, (-1, GROUP_COLUMNS))
        latent = (groups * scales.view(torch.float32)[..., None]).flatten(-2)
        return torch.cat([latent, rope.view(torch.bfloat16)], -1)[..., : self.format.columns]

    def store(
        self,
        cache: torch.Tensor,
        index: tuple[torch.Tensor, ...],
        tokens: torch.Tensor,
        descale: torch.Tensor | None,
    ) -> None:
        """A key's row holds its value too."""
        if self.format.columns > LATENT_COLUMNS:
            cache[index] = encode(tokens)


def encode(keys: torch.Tensor) -> torch.Tensor:
    """The rows' bytes. Scales are powers of two, as vLLM's are."""
    groups = keys[..., :LATENT_COLUMNS].float().unflatten(-1, (-1, GROUP_COLUMNS))
    least = groups.abs().amax(-1) * (1 / FP8_E4M3.largest)
    scales = power_of_two_above(least.clamp(min=SMALLEST_GROUP_SCALE))
    codes = (groups / scales[..., None]).flatten(-2).to(FP8_E4M3.dtype)
    parts = codes, scales, keys[..., LATENT_COLUMNS:].bfloat16()
    return torch.cat([x.contiguous().view(torch.uint8) for x in parts], dim=-1)


def power_of_two_above(values: torch.Tensor) -> torch.Tensor:
    """The least that is no smaller, of positive float32."""
    return (values.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
