"""Seeded problems, and the verdict on a kernel's answer. `attn-backend check` and tests use it."""
