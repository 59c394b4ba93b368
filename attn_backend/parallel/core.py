"""What the ring and Ulysses share."""

from __future__ import annotations

import torch
import torch.distributed as dist

from attn_backend.modes import autocast_dtype, cast, refuse_transforms
from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import Core, Inputs
from attn_backend.parallel.agreement import Claim, agree
from attn_backend.parallel.transport import Transport
from attn_backend.parallel.zigzag import Zigzag


class ParallelCore(Core):
    """A core over shards of q, k and v."""

    def __init__(self, config: AttentionConfig, group: dist.ProcessGroup | None) -> None:
        super().__init__(config)
        self._transport = Transport(group)

    @torch.compiler.disable  # Its transfers depend on lengths that it reads on the host.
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
        """q, k and v are this rank's shards. `cu_seqlens` describes the whole batch."""
        q, k, v = cast(autocast_dtype(q), q, k, v)
        inputs = Inputs(q, k, v, cu_seqlens, sinks, alibi_slopes)

        def claim() -> Claim:
            self._check(inputs)
            refuse_transforms(type(self).__name__, **inputs._asdict())
            # A rank that skipped the backward pass would leave the others waiting in it.
            learning = [
                name
                for name, x in inputs._asdict().items()
                if x is not None and x.requires_grad and torch.is_grad_enabled()
            ]
            common = f"{type(self).__name__} of {self.config}, gradients for {learning}"
            return Claim(q, cu_seqlens, common)

        cut = agree(self._transport, claim)
        flat = inputs._replace(q=q.flatten(0, -3), k=k.flatten(0, -3), v=v.flatten(0, -3))
        return self._attend_shard(flat, cut).unflatten(0, q.shape[:-2])

    def _attend_shard(self, inputs: Inputs, cut: Zigzag) -> torch.Tensor:
        """q, k, v and the result are [tokens, heads, dim] in either layout."""
        raise NotImplementedError
