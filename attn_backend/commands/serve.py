"""`attn-backend serve`."""

from __future__ import annotations

import argparse
import sys

from attn_backend.commands.machine import version

_PACKAGES = ("transformers", "accelerate", "fastapi", "openai", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # MODEL goes on with the flags. Only their parser can tell it from a flag's value.
    parser.usage = "%(prog)s MODEL [--host 127.0.0.1] [--port 8000] [flags]"


def run(flags: list[str]) -> int:
    if missing := [package for package in _PACKAGES if version(package) is None]:
        way_out = 'run pip install ".[serve]" in the source tree'
        print(f"The server needs {', '.join(missing)}: {way_out}.", file=sys.stderr)
        return 1
    try:
        from attn_backend.integrations.transformers import hooks

        hooks.patch_batching()
        from attn_backend.integrations.transformers import server

        server.main(flags)
    except (ImportError, OSError) as error:  # OSError is transformers' word for a missing model.
        print(error, file=sys.stderr)
        return 1
    return 0
