"""Stand in for the card and its driver, so that the launchers take CPU tensors."""

import random
from contextlib import contextmanager
from dataclasses import replace

import pytest

from attn_backend.jit import counters
from attn_backend.jit.driver import Kernel
from attn_backend.kernels import cards
from tests.cards import CARDS
from tests.emulator import tensor_maps
from tests.emulator.program import KernelFault, Program


@contextmanager
def emulating(card, *, multiprocessors=4, seed=0):
    """Within it, the CPU is `card`. Each launch runs its threads in another order."""
    card = replace(CARDS.get(card, card), multiprocessors=multiprocessors)
    seeds = random.Random(seed)

    def load(kernel, source, arch, device, *, threads, parameter_sizes, shared_bytes=0):
        program = Program.of(source)
        if shared_bytes > card.shared_bytes:
            raise KernelFault(f"{source.symbol} asks the {card.name} for {shared_bytes} bytes")
        if list(parameter_sizes) != program.parameter_sizes:
            raise KernelFault(
                f"{source.symbol} takes {program.parameter_sizes} bytes, not {parameter_sizes}"
            )
        base = 1024 if arch.startswith("sm_90") else 0
        kernel.emulated = program, threads, {"shared_bytes": shared_bytes, "shared_base": base}

    def launch(kernel, blocks, parameters, *, early):
        program, threads, shared = kernel.emulated
        program.launch(blocks, threads, parameters, seed=seeds.getrandbits(64), **shared)
        counters.launches += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__init__", load)
        patch.setattr(Kernel, "launch", launch)
        # Many modules hold `describe` by name, so it stays, and what it builds is replaced.
        patch.setattr(cards, "Card", lambda **properties: card)
        tensor_maps.install(patch)
        cards.describe.cache_clear()
        try:
            yield card
        finally:
            cards.describe.cache_clear()
