"""Stand in for the card and its driver, so that the launchers take CPU tensors."""

import random
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

import pytest
import torch

from attn_backend.jit import counters
from attn_backend.jit.driver import Kernel
from attn_backend.kernels import cards
from attn_backend.kernels.cuda import loader
from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.cuda.write_cache import CacheWriter
from attn_backend.kernels.selection import FAMILIES
from tests.cards import CARDS
from tests.emulator import tensor_maps
from tests.emulator.program import KernelFault, Program

_POISON = 0xFF
_data_ptr, _empty = torch.Tensor.data_ptr, torch.empty

# A kernel can know only of tensors whose address was taken, so these are its global memory.
_storages = WeakValueDictionary()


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

    def start(kernel, blocks, parameters, early):
        program, threads, shared = kernel.emulated
        memory = list(_storages.values())
        program.launch(blocks, threads, parameters, memory, seed=seeds.getrandbits(64), **shared)
        counters.launches += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__init__", load)
        patch.setattr(Kernel, "_start", start)
        # Many modules hold `describe` by name, so it stays, and what it builds is replaced.
        patch.setattr(cards, "Card", lambda **properties: card)
        patch.setattr(torch.Tensor, "data_ptr", _noted_address)
        patch.setattr(torch, "empty", _poisoned_bytes)
        tensor_maps.install(patch)
        _forget_the_card()
        try:
            yield card
        finally:
            _forget_the_card()


def _forget_the_card():
    cards.describe.cache_clear()
    loader._load.cache_clear()
    for family in FAMILIES.values():
        if isinstance(family, CudaFamily):
            family._cache_writer = CacheWriter(family.target)


def _noted_address(tensor):
    storage = tensor.untyped_storage()
    _storages[id(storage)] = storage
    return _data_ptr(tensor)


def _poisoned_bytes(*size, **options):
    """Plans allocate their buffers and scratch as bytes."""
    tensor = _empty(*size, **options)
    return tensor.fill_(_POISON) if tensor.dtype == torch.uint8 else tensor
