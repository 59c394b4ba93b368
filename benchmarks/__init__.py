"""Benchmarks of attn_backend against vLLM's own backends. README.md has the commands."""
