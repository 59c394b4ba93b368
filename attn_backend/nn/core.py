"""What all cores share: one call signature, its checks, and what a ring asks of them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from attn_backend.checks import ANY, AtLeast, as_tensor, check_tensor
from attn_backend.keywords import read_values
from attn_backend.modes import autocast_dtype, cast
from attn_backend.nn.config import AttentionConfig
from attn_backend.spec import FLOATS


class Inputs(NamedTuple):
    """One call of a core."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cu_seqlens: torch.Tensor | None
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None


class Core(torch.nn.Module):
    """Self-attention from q, k and v. A core owns no parameters, so any can replace any other."""

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        if not isinstance(config, AttentionConfig):
            raise TypeError(f"config must be an AttentionConfig, not {type(config).__name__}")
        self.config = config

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        cu_seqlens: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend over [batch, seq, heads, dim], or over [tokens, heads, dim] with `cu_seqlens`."""
        q, k, v = cast(autocast_dtype(q), q, k, v)
        inputs = Inputs(q, k, v, cu_seqlens, sinks, alibi_slopes)
        self._check(inputs)
        return self._attend(inputs)

    def _attend(self, inputs: Inputs) -> torch.Tensor:
        raise NotImplementedError

    def _check(self, inputs: Inputs) -> None:
        config, device = self.config, as_tensor("q", inputs.q).device
        if inputs.cu_seqlens is not None:
            check_tensor("cu_seqlens", inputs.cu_seqlens, (torch.int32,), device, (AtLeast(1),))
        rows = (ANY, ANY) if inputs.cu_seqlens is None else (ANY,)
        q = check_tensor("q", inputs.q, FLOATS, device, (*rows, config.q_heads, config.head_size))
        for name, tensor, size in (
            ("k", inputs.k, config.head_size),
            ("v", inputs.v, config.out_size),
        ):
            check_tensor(name, tensor, (q.dtype,), device, (*q.shape[:-2], config.kv_heads, size))
        for name, factor, option, dtypes in (
            ("sinks", inputs.sinks, "sinks", FLOATS),
            ("alibi_slopes", inputs.alibi_slopes, "alibi", (torch.float32,)),
        ):
            if getattr(config, option) != (factor is not None):
                raise ValueError(f"{name} must be given exactly when the config has {option}=True")
            if factor is not None:
                check_tensor(name, factor, dtypes, device, (config.q_heads,))

    def extra_repr(self) -> str:
        return repr(self.config)


CoreFactory = Callable[[AttentionConfig], Core]


class Packing(NamedTuple):
    """Packed requests whose queries and keys may differ in number, and their mask."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    longest: int  # bounds both the queries and the keys of a request
    window: tuple[int, int]  # around the diagonal that ends at a request's last query and key


@runtime_checkable
class Mergeable(Protocol):
    """A core whose results over some of the keys can be merged."""

    def attend_part(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the LSE [heads, tokens] at the core's scale and softcap, with no sinks."""


def read_lengths(cu_seqlens: torch.Tensor, tokens: int | None = None) -> tuple[int, ...]:
    """The documents' lengths, on the host. They must add up to `tokens`, if that is given."""
    edges = read_values("cu_seqlens", cu_seqlens)
    lengths = tuple(stop - start for start, stop in pairwise(edges))
    if edges[0] != 0 or min(lengths, default=0) < 0:
        raise ValueError("cu_seqlens must be a running sum of lengths that starts at 0")
    if tokens not in (None, edges[-1]):
        raise ValueError(f"cu_seqlens ends at {edges[-1]}, but there are {tokens} tokens")
    return lengths
