"""The `torch` family: every feature on any device, through batched PyTorch ops."""

from attn_backend.kernels.pytorch.family import TorchFamily

__all__ = ["TorchFamily"]
