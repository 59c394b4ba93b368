"""The `hopper` family: sm_90, through wgmma, TMA and warp specialisation."""

from attn_backend.kernels.cuda.sm90.family import HopperFamily

__all__ = ["HopperFamily"]
