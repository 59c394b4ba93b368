"""The `attn-backend` command."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from attn_backend.jit.nvrtc import CompileError
from attn_backend.kernels.cards import describe
from attn_backend.kernels.precompile import TARGETS, compile_all
from attn_backend.kernels.selection import families_on, support
from attn_backend.spec import FP8, Problem
from attn_backend.verify.draw import Variant, draw
from attn_backend.verify.inputs import build
from attn_backend.verify.timing import timings
from attn_backend.verify.verdict import faults

_PACKAGES = ("attn-backend", "torch", "cuda-bindings", "triton", "vllm", "transformers")
_SEEDS = 4


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attn-backend", description="Attention kernels for vLLM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, summary in (
        ("demo", _demo, "generate text through vLLM, on the GPU if there is one"),
        ("info", _info, "show versions, devices, and the kernel family chosen and why"),
        ("check", _check, "test every usable family against the reference, and time the first"),
        ("compile", _compile, "write a target's cubins; needs no GPU"),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    compiling = commands.choices["compile"]
    compiling.add_argument("--arch", required=True, choices=TARGETS, help="the target")
    compiling.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write")
    options = vars(parser.parse_args(arguments))
    status: int = options.pop("run")(**options)
    return status


def _demo() -> int:
    if _version("vllm") is None:
        print('The demo needs vLLM: run pip install ".[vllm]" in the source tree.', file=sys.stderr)
        return 1
    from attn_backend.integrations.vllm import demo

    demo.main()
    return 0


def _print_versions() -> None:
    print(f"{'python':<14}{platform.python_version()}")
    for package in _PACKAGES:
        print(f"{package:<14}{_version(package) or 'not installed'}")


def _info() -> int:
    _print_versions()
    for device in _devices():
        card = describe(device)
        print(f"\n{_title(device)}")
        for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16), ("FP8", FP8)):
            verdict = support(card, _paged_layer(128, dtype))
            print(f"  {name}: {verdict.family or 'none'}")
            for family, cause in verdict.refusals.items():
                # Whether a family runs on the card at all does not depend on the dtype.
                if dtype == torch.float16 or family in families_on(card):
                    print(f"    not {family}: {cause}")
    return 0


def _check() -> int:
    _print_versions()
    failed = False
    # Cards of one model run the same code, so one of each is enough.
    for card, device in {describe(device): device for device in reversed(_devices())}.items():
        for place, family in enumerate(families_on(card)):
            print(f"\n{family} on {_title(device)}")
            layers = (_paged_layer(128, dtype) for dtype in (torch.bfloat16, torch.float16))
            for layer in layers:
                if not (cause := support(card, layer, family).refusals.get(family)):
                    failed |= not _check_family(family, device, layer, first_choice=place == 0)
                    break
            else:
                print(f"  not usable: {cause}")
    print("\nSome results are wrong." if failed else "\nAll results match the reference.")
    return int(failed)


def _check_family(family: str, device: torch.device, layer: Problem, *, first_choice: bool) -> bool:
    """Each variant costs a compile, so the families that a card seldom uses get fewer."""
    right = True
    variants = _checked(layer.q_dtype)
    for variant in variants if first_choice else variants[:2]:
        found = []
        for seed in range(_SEEDS):
            inputs = build(draw(variant, seed, device), device)
            if lines := faults(inputs, *inputs.attend(family), family):
                found += [*lines, repr(inputs.case)]
        print(f"  {variant!s:<44}{'FAILED' if found else 'ok'}", *found, sep="\n    ")
        right &= not found
    if first_choice:
        for line in timings(layer, family, device):
            print(f"  {line}")
    return right


def _checked(half: torch.dtype) -> list[Variant]:
    return [
        Variant(half, half, 128),
        Variant(half, FP8, 128, decode_rows=16),
        Variant(half, half, 64, decode_rows=8, small_window=True),
        Variant(torch.float16, torch.float16, 256, decode_rows=16),
        Variant(FP8, FP8, 64),
    ]


def _compile(arch: str, out: Path) -> int:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        print(f"--out must name a directory that can be written: {error}", file=sys.stderr)
        return 1
    try:
        print(*compile_all(arch, out), sep="\n")
    except CompileError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _devices() -> list[torch.device]:
    """Every GPU, or else the CPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus or [torch.device("cpu")]


def _title(device: torch.device) -> str:
    card = describe(device)
    if card.vendor == "cpu":
        return "cpu (no GPU found)"
    if card.vendor == "amd":
        return f"{device}, {card.name} ({card.gfx}, {card.multiprocessors} CUs)"
    major, minor = card.capability
    return f"{device}, {card.name} (capability {major}.{minor}, {card.multiprocessors} SMs)"


def _paged_layer(head_size: int, dtype: torch.dtype) -> Problem:
    return Problem(
        q_heads=32,
        kv_heads=8,
        head_size=head_size,
        value_size=head_size,
        q_dtype=dtype,
        kv_dtype=dtype,
        out_dtype=torch.bfloat16 if dtype == FP8 else dtype,
        page_size=16,
        window=(-1, 0),
    )


if __name__ == "__main__":
    sys.exit(main())
