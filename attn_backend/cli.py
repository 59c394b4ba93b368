"""The `attn-backend` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

from attn_backend.commands.machine import version


@dataclass(frozen=True)
class Command:
    summary: str
    passes_to: str = ""
    """The program that gets the flags which we do not know. `run` takes them as `flags`."""


# Each is the module of that name in `commands`. All are imported for `--help`, so one that needs
# vLLM or transformers imports it when it runs.
COMMANDS = {
    "demo": Command("generate text through vLLM, on the GPU if there is one"),
    "info": Command("show versions, devices, and the kernel family chosen and why"),
    "check": Command("test every usable family against the reference, and time the first"),
    "compare": Command("time a model on vLLM's own backend and on ours, and check both", "vLLM"),
    "warm": Command("compile the kernels that a vLLM deployment needs; needs no GPU", "vLLM"),
    "compile": Command("write a target's cubins; needs no GPU"),
    "serve": Command(
        "start transformers' OpenAI-compatible server, with continuous batching",
        passes_to="`transformers serve`, whose --help lists them",
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    known, flags = parser.parse_known_args(arguments)
    options = vars(known)
    if options.pop("passes_to"):
        options["flags"] = flags
    elif flags:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    status: int = options.pop("run")(**options)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attn-backend", description="Attention kernels for vLLM.")
    release = version("attn-backend") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {release}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        module = import_module(f"attn_backend.commands.{name}")
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=command.passes_to and f"Any other flags go to {command.passes_to}.",
            # Another program's flag must not pass for the start of one of ours.
            allow_abbrev=not command.passes_to,
        )
        subparser.set_defaults(run=module.run, passes_to=command.passes_to)
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
