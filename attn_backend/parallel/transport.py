"""Move tensors among the ranks of a process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


class Transport:
    """Ranks count within the group. gloo cannot send GPU memory, so that goes through the host."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "context parallelism needs torch.distributed; start with torchrun and call "
                "torch.distributed.init_process_group() first"
            )
        self.group = group
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process")
        self._has_nccl = "nccl" in dist.get_backend_config(group)

    def __deepcopy__(self, memo: object) -> Transport:
        """A copy of a model talks over the same group, which cannot be copied."""
        return self

    def _wire(self, device: torch.device) -> torch.device:
        return device if self._has_nccl else torch.device("cpu")

    def share_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`, of which all give equally many."""
        own = torch.tensor(numbers, device="cuda" if self._has_nccl else "cpu")
        everyone = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(everyone, own, group=self.group)
        return torch.stack(everyone).tolist()

    def share_text(self, text: str) -> list[str]:
        """Every rank's `text`."""
        own = list(text.encode())
        sizes = [size for (size,) in self.share_numbers([len(own)])]
        padded = self.share_numbers(own + [0] * (max(sizes) - len(own)))
        return [bytes(row[:size]).decode() for row, size in zip(padded, sizes, strict=True)]

    def add_up(self, own: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `own`."""
        total = own.to(self._wire(own.device), copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(own.device)

    def swap(
        self, outgoing: torch.Tensor, to: int, rows: int, source: int
    ) -> Callable[[], torch.Tensor]:
        """Start to send `outgoing` and to receive `rows` like rows. The result waits for both."""
        device = outgoing.device
        outgoing = outgoing.to(self._wire(device))
        incoming = outgoing.new_empty((rows, *outgoing.shape[1:]))
        transfers = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, tensor, peer in (
                (dist.isend, outgoing, to),
                (dist.irecv, incoming, source),
            )
            if len(tensor)
        ]
        pending = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> torch.Tensor:
            for transfer in pending:
                transfer.wait()
            transfers.clear()  # It kept `outgoing` alive until now.
            return incoming.to(device)

        return wait

    def all_to_all(
        self, outgoing: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        """Send `sent[r]` rows to rank r and get `received[r]` from it. Gradients flow back."""
        return _AllToAll.apply(outgoing, self, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outgoing: torch.Tensor, transport: Transport, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        ctx.way_back = (transport, received, sent)
        wired = outgoing.to(transport._wire(outgoing.device)).contiguous()
        incoming = wired.new_empty((sum(received), *wired.shape[1:]))
        dist.all_to_all_single(incoming, wired, received, sent, group=transport.group)
        return incoming.to(outgoing.device)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _AllToAll.apply(gradients[0], *ctx.way_back), None, None, None
