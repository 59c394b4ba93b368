"""The `ampere`, `turing`, `volta` and `pascal` families: one kernel, `csrc/tiled.cu`."""

from attn_backend.kernels.tiled.family import TiledFamily
from attn_backend.kernels.tiled.generations import AMPERE, PASCAL, TURING, VOLTA

__all__ = ["AMPERE", "PASCAL", "TURING", "VOLTA", "TiledFamily"]
