"""The `ampere`, `turing`, `volta` and `pascal` families: one generic kernel."""

from attn_backend.kernels.cuda.generic.family import GenericFamily
from attn_backend.kernels.cuda.generic.generations import AMPERE, PASCAL, TURING, VOLTA

__all__ = ["AMPERE", "PASCAL", "TURING", "VOLTA", "GenericFamily"]
