"""The collectives that data-parallel experts need, which vLLM's CPU communicator lacks."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _gather_rows(self, tensors, dim, sizes):
    assert dim == 0
    by_rank = [None] * self.world_size
    dist.all_gather_object(by_rank, tensors, group=self.cpu_group)
    return [torch.cat(parts) for parts in zip(*by_rank, strict=True)]


def _sum_and_scatter_rows(self, tensor, dim, sizes):
    total = tensor.clone()
    dist.all_reduce(total, group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv = _gather_rows
CpuCommunicator.reduce_scatterv = _sum_and_scatter_rows


class Extension:
    """Naming this as `worker_extension_cls` makes each worker import the module."""
