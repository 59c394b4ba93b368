"""Compile a Triton kernel for an explicit signature, and launch it.

Triton's own launcher compiles again when an integer becomes 1 or a multiple of 16, or a pointer
becomes None. With the signature fixed beforehand, no argument's value can cause a compile.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from attn_backend.jit import counters, rehearsal, triton_cache
from attn_backend.kernels.cards import describe
from attn_backend.spec import Card


@dataclass(frozen=True)
class Source:
    """A kernel to compile. Its parameters are its records, and then its constants."""

    function: Any
    records: tuple[Any, ...]
    """Type names. "*bf16:16" and "i64:8" promise an address or a value that is such a multiple."""
    constants: tuple[Any, ...] = ()
    warps: int = 4
    stages: int = 1
    registers: int | None = None


def compile_for(source: Source, card: Card) -> Any:
    """Triton's compiled kernel. It needs no GPU."""
    promises: dict[tuple[int, ...], list[list[Any]]] = {}

    def plain(node: Any, path: tuple[int, ...]) -> Any:
        if isinstance(node, tuple):
            return type(node)(*(plain(part, (*path, i)) for i, part in enumerate(node)))
        name, _, multiple = node.partition(":")
        if multiple:
            promises[path] = [["tt.divisibility", int(multiple)]]
        return name

    names = source.function.arg_names
    types = [plain(record, (i,)) for i, record in enumerate(source.records)]
    signature = dict(zip(names, types + ["constexpr"] * len(source.constants), strict=True))
    constants = dict(zip(names[len(types) :], source.constants, strict=True))
    options = {"num_warps": source.warps, "num_stages": source.stages}
    if source.registers is not None:
        options["maxnreg"] = source.registers
    program = ASTSource(source.function, signature, constants, promises)
    return triton_cache.compiled(program, _target(card), options)


def _target(card: Card) -> GPUTarget:
    if card.vendor == "amd":
        return GPUTarget("hip", card.gfx, 64 if card.gfx.startswith("gfx9") else 32)
    major, minor = card.capability
    return GPUTarget("cuda", 10 * major + minor, 32)


class Kernel:
    """A kernel that is loaded on one device."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self._device = device.index
        self._constants = source.constants
        if rehearsal.current:
            build = partial(compile_for, source, describe(device))
            label = f"Triton {source.function.__name__}"
            rehearsal.current.kernels[source] = rehearsal.Wanted(label, build)
            return
        with torch.cuda.device(self._device):
            self._compiled = compile_for(source, describe(device))
            self._compiled[1, 1, 1]  # Asking for a launcher loads the binary.
        counters.compiles += 1

    def launch(self, grid: tuple[int, int], *records: Any) -> None:
        """On the device's current stream."""
        with torch.cuda.device(self._device):
            self._compiled[*grid, 1](*records, *self._constants)
        counters.launches += 1


@cache
def load(source: Source, device: torch.device) -> Kernel:
    return Kernel(source, device)
