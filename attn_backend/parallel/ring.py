"""The ring: queries stay, and each rank's keys and values visit the ranks that can see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from attn_backend.autograd import attention_backward
from attn_backend.kernels.gradients import sink_gradient
from attn_backend.keywords import Keywords
from attn_backend.modes import refuse_tangent
from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import CoreFactory, Inputs, Mergeable
from attn_backend.nn.native import NativeCore
from attn_backend.ops import merge_states
from attn_backend.parallel.core import ParallelCore
from attn_backend.parallel.ring_steps import Block, Step, ring_steps
from attn_backend.parallel.transport import Transport
from attn_backend.parallel.zigzag import Zigzag


class RingCore(ParallelCore):
    """`core` is called once, with `config`, to build the core of the forward pass.

    The backward pass needs only the merged output and LSE, and runs this package's kernels.
    """

    def __init__(
        self,
        config: AttentionConfig,
        core: CoreFactory = NativeCore,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(config, group)
        if config.alibi:
            raise ValueError("RingCore cannot honour alibi across shards; use UlyssesCore")
        local = core(config)
        if not isinstance(local, Mergeable):
            raise ValueError(
                f"RingCore merges by LSE, which {type(local).__name__} does not give; "
                "use NativeCore or FlashCore inside it, or UlyssesCore"
            )
        if isinstance(local, NativeCore) and local.batch_invariant:
            raise ValueError("RingCore's merges cannot honour batch_invariant; use UlyssesCore")
        self.local = local

    def _attend_shard(self, inputs: Inputs, cut: Zigzag) -> torch.Tensor:
        steps = ring_steps(cut, self.config.window, self._transport.rank, inputs.q.device)
        return _Ring.apply(inputs.q, inputs.k, inputs.v, inputs.sinks, self, steps)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        ring: RingCore,
        steps: list[Step],
    ) -> torch.Tensor:
        out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float32)
        lse = out.new_full((q.shape[1], len(q)), -torch.inf)
        if sinks is not None:
            lse[:] = sinks[:, None]  # They are the first part of the merge, and so count once.
        for step, visiting in _visits(ring._transport, steps, k, v):
            for block in step.blocks:
                rows = block.queries
                part, part_lse = ring.local.attend_part(
                    q[rows], *_split(visiting[block.keys], k, v), block.packing
                )
                out[rows], lse[:, rows] = merge_states(
                    [out[rows], part.float()], [lse[:, rows], part_lse]
                )
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.ring, ctx.steps = ring, steps
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (d_out,), (q, k, v, sinks, out, lse) = gradients, ctx.saved_tensors
        refuse_tangent("RingCore", "the output's gradient", d_out)
        transport = ctx.ring._transport
        d_q, delta = torch.zeros_like(q, dtype=torch.float32), torch.zeros_like(lse)
        d_kv = d_q.new_zeros((*k.shape[:-1], k.shape[-1] + v.shape[-1]))
        returning: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = []

        def collect() -> None:
            while returning:
                rows, wait = returning.pop()
                d_kv.index_add_(0, rows, wait())

        for step, visiting in _visits(transport, ctx.steps, k, v):
            d_visiting = torch.zeros_like(visiting, dtype=torch.float32)
            for block in step.blocks:
                rows = block.queries
                part_q, part_k, part_v, delta[:, rows] = attention_backward(
                    d_out[rows],
                    None,
                    out[rows],
                    lse[:, rows],
                    q[rows],
                    *_split(visiting[block.keys], k, v),
                    *_keywords(block, ctx.ring),
                )
                d_q.index_add_(0, rows, part_q.float())
                d_visiting.index_add_(0, block.keys, torch.cat([part_k, part_v], -1).float())
            collect()  # The last step's gradients travelled during this one.
            if step.source == transport.rank:
                d_kv.index_add_(0, step.sent, d_visiting)
            else:
                wait = transport.swap(d_visiting, step.source, len(step.sent), step.to)
                returning.append((step.sent, wait))
        collect()

        d_sinks = None if sinks is None else sink_gradient(sinks, lse, delta)
        return d_q.to(q.dtype), *_split(d_kv.to(k.dtype), k, v), d_sinks, None, None


def _visits(
    transport: Transport, steps: list[Step], k: torch.Tensor, v: torch.Tensor
) -> Iterator[tuple[Step, torch.Tensor]]:
    """Each step with its keys and values side by side, while the next step's are on their way."""

    def outgoing(step: Step) -> torch.Tensor:
        return torch.cat([k[step.sent], v[step.sent]], dim=-1)

    current, visiting = steps[0], outgoing(steps[0])
    for step in steps[1:]:
        wait = transport.swap(outgoing(step), step.to, step.received, step.source)
        yield current, visiting
        current, visiting = step, wait()
    yield current, visiting


def _split(
    both: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Undo the joining of tensors like `k` and `v`."""
    return both[..., : k.shape[-1]], both[..., -v.shape[-1] :]


def _keywords(block: Block, ring: RingCore) -> Keywords:
    packing, config = block.packing, ring.config
    return Keywords(
        cu_seqlens_q=packing.cu_seqlens_q,
        cu_seqlens_k=packing.cu_seqlens_k,
        max_seqlen_q=packing.longest,
        max_seqlen_k=packing.longest,
        softmax_scale=config.scale,
        window_left=packing.window[0],
        window_right=packing.window[1],
        softcap=config.softcap,
        deterministic=not isinstance(ring.local, NativeCore) or ring.local.deterministic,
    )
