"""The RoPE tables of all of a server's YaRN factors, end to end, and each token's row in them.

A model that is given rows in place of positions rotates each request by its own factor, with the
kernels and the graphs that it already has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from attn_backend.serving.transfer import int32_on
from attn_backend.serving.yarn import NATIVE, Yarn

# The paper's and transformers' defaults. A pair that turns more often than the first within the
# base length keeps its frequency, and one that turns less often than the second is interpolated.
BETA_FAST, BETA_SLOW = 32, 1


def inverse_frequencies(
    factor: float, base_length: int, theta: float, rotary_size: int, device: torch.device
) -> torch.Tensor:
    """float32 [rotary_size / 2]: radians for each position."""
    pairs = torch.arange(rotary_size // 2, dtype=torch.float32, device=device)
    periods = theta ** (2 * pairs / rotary_size)  # in positions for each radian
    if factor == NATIVE:
        return 1 / periods

    def pair_that_turns(times: int) -> float:
        return rotary_size * math.log(base_length / (times * math.tau), theta) / 2

    first = max(math.floor(pair_that_turns(BETA_FAST)), 0)
    last = min(math.ceil(pair_that_turns(BETA_SLOW)), rotary_size - 1)
    interpolated = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.lerp(1 / periods, 1 / (factor * periods), interpolated)


def joined_table(
    yarn: Yarn, theta: float, rotary_size: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """[rows, rotary_size]: cosines, then sines. They hold no temperature; the kernel applies it.

    The last factor's rows run to the longest length. Rejected drafts and padding can have any
    position below that with any factor, and must still land within the table.
    """
    lengths = dict(yarn.lengths) | {max(yarn.lengths): yarn.longest}
    tables = []
    for factor, length in lengths.items():
        frequencies = inverse_frequencies(factor, yarn.base_length, theta, rotary_size, device)
        angles = torch.arange(length, dtype=torch.float32, device=device).outer(frequencies)
        tables.append(torch.cat((angles.cos(), angles.sin()), dim=-1).to(dtype))
    return torch.cat(tables)


class TableRows:
    """Each token's row of the `joined_table`, in a tensor that graphs can keep."""

    def __init__(self, yarn: Yarn, max_tokens: int, device: torch.device) -> None:
        self.tensor = torch.zeros(max_tokens, dtype=torch.int64, device=device)
        self._tokens = torch.arange(max_tokens, dtype=torch.int32, device=device)
        starts = accumulate(yarn.lengths.values(), initial=0)
        self._first_rows = dict(zip(yarn.lengths, starts, strict=False))

    def update(
        self, positions: torch.Tensor, factors: Sequence[float], cu_seqlens_q: torch.Tensor
    ) -> torch.Tensor:
        """The rows of a step. `factors` has one for each request, or none if all are native."""
        rows = self.tensor[: len(positions)]
        if not factors:
            return rows.copy_(positions)
        # Request i's tokens come after i + 1 starts, so the first entry is never read.
        (first_rows,) = int32_on(rows.device, [0, *(self._first_rows[each] for each in factors)])
        # With adaptive verification only the device knows where each request's tokens start.
        starts = cu_seqlens_q[: len(factors)]
        starts_passed = torch.bucketize(self._tokens[: len(rows)], starts, right=True)
        return torch.add(positions, first_rows[starts_passed], out=rows)
