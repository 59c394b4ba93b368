"""The class that is registered under our name."""

from __future__ import annotations

from attn_backend.integrations.vllm.backend import Backend as Front

__all__ = ["Front"]
