"""`attn-backend demo`."""

from __future__ import annotations

import sys

from attn_backend.commands.machine import vllm_obstacle


def run() -> int:
    if obstacle := vllm_obstacle():
        print(obstacle, file=sys.stderr)
        return 1
    from attn_backend.integrations.vllm import demo

    demo.main()
    return 0
