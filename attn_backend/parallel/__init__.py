"""Context parallelism: cores that attend over tokens spread across a process group."""

from attn_backend.parallel.ring import RingCore
from attn_backend.parallel.sharding import gather, shard
from attn_backend.parallel.ulysses import UlyssesCore

__all__ = ["RingCore", "UlyssesCore", "gather", "shard"]
