"""`attn-backend demo`."""

from __future__ import annotations

import sys

from attn_backend.commands.machine import version


def run() -> int:
    if version("vllm") is None:
        print('The demo needs vLLM: run pip install ".[vllm]" in the source tree.', file=sys.stderr)
        return 1
    from attn_backend.integrations.vllm import demo

    demo.main()
    return 0
