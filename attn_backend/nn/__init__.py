"""Interchangeable attention cores, and a layer that puts projections around one."""

from attn_backend.nn.config import AttentionConfig
from attn_backend.nn.core import Core
from attn_backend.nn.flash import FlashCore
from attn_backend.nn.layer import AttentionLayer
from attn_backend.nn.native import NativeCore
from attn_backend.nn.sdpa import SdpaCore

__all__ = ["AttentionConfig", "AttentionLayer", "Core", "FlashCore", "NativeCore", "SdpaCore"]
