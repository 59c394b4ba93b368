"""Run the `triton` family's kernels on the CPU, in Triton's interpreter, as tuned for a given card.

TRITON_INTERPRET=1 would hold for the whole process, and other tests compile. So the interpreter is
entered for one launch at a time, and is given the types of the signature that a card compiles.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from attn_backend.kernels import selection
from attn_backend.kernels.triton import family as triton_family
from attn_backend.kernels.triton import launch, schedule
from attn_backend.kernels.triton.backward import run as backward
from attn_backend.kernels.triton.tuning import tune
from attn_backend.spec import FP8, FP8_FNUZ

_BUILDER = interpreter.interpreter_builder
_DTYPES = {
    tl.float8e4nv: FP8,
    tl.float8e4b8: FP8_FNUZ,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


def install(monkeypatch, card, step_keys=None):
    """Let `kernel="triton"` take CPU tensors, until `monkeypatch` is undone.

    The time goes by the number of blocks and of steps. So the card has few multiprocessors, and
    tests with very many keys give `step_keys`.
    """
    card = replace(card, multiprocessors=4)
    if step_keys is not None:
        monkeypatch.setattr(schedule, "tune", lambda *a: replace(tune(*a), keys=step_keys))
    table = [replace(row, runs_on=lambda card: True) for row in selection._TABLE]
    monkeypatch.setattr(selection, "_TABLE", table)
    monkeypatch.setattr(schedule, "describe", lambda device: card)
    monkeypatch.setattr(backward, "describe", lambda device: card)
    monkeypatch.setattr(triton_family, "runs_on", lambda card: True)
    monkeypatch.setattr(launch, "load", lambda source, device: _Kernel(source))
    monkeypatch.setattr(JITFunction, "__call__", lambda f, *a, **k: _rewritten(f.fn)(*a, **k))

    # The interpreter multiplies bfloat16 as integers, and rounds to the narrow types inexactly.
    cast = _BUILDER.cast_impl

    def cast_exactly(value, to, rounding=None):
        both_floats = value.dtype.scalar in _DTYPES and to.scalar in _DTYPES
        return _convert(value, to.scalar) if both_floats else cast(value, to)

    def dot(a, b, sums, *precision):
        a, b = (_convert(x, tl.float32).data for x in (a, b))
        # One product for each row, since a library's sums may depend on a row's place.
        return interpreter.TensorHandle((a[:, None] @ b)[:, 0] + sums.data, tl.float32)

    monkeypatch.setattr(_BUILDER, "cast_impl", cast_exactly)
    monkeypatch.setattr(_BUILDER, "create_fp_to_fp", cast_exactly)
    monkeypatch.setattr(_BUILDER, "create_dot", dot)
    monkeypatch.setattr(_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False))
    _fuse_multiply_adds(monkeypatch)


def _fuse_multiply_adds(monkeypatch):
    """Round `a * b + c` once, as a card does, while other uses of `a * b` get it rounded."""
    multiply = _BUILDER.create_fmul

    def remember(a, b):
        product = multiply(a, b)
        if product.dtype.scalar == tl.float32:
            product.attr["factors"] = (a.data, b.data)
        return product

    def unrounded(value):
        factors = value.attr.get("factors")
        return np.multiply(*factors, dtype=np.float64) if factors else value.data

    def fused(operation):
        return lambda a, b: interpreter.TensorHandle(
            operation(unrounded(a), unrounded(b)).astype(a.data.dtype), a.dtype.scalar
        )

    monkeypatch.setattr(_BUILDER, "create_fmul", remember)
    monkeypatch.setattr(_BUILDER, "create_fadd", fused(np.add))
    monkeypatch.setattr(_BUILDER, "create_fsub", fused(np.subtract))


class _Kernel:
    def __init__(self, source):
        self._source = source

    def launch(self, grid, *records):
        source = self._source
        arguments = [_typed(*pair) for pair in zip(source.records, records, strict=True)]
        patches = interpreter._patch_lang(_BOTH_LANGUAGES)
        try:
            _BUILDER.set_grid_dim(*grid, 1)
            with np.errstate(all="ignore"):
                for block in np.ndindex(*grid, 1):
                    _BUILDER.set_grid_idx(*block)
                    source.function(*arguments, *source.constants)
        finally:
            patches.restore()


# The interpreter takes over the modules that it finds among a function's globals.
_BOTH_LANGUAGES = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


@cache
def _rewritten(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _typed(name, value):
    if isinstance(name, tuple):
        return type(name)(*(_typed(*pair) for pair in zip(name, value, strict=True)))
    name, _, multiple = name.partition(":")
    assert not multiple or value % int(multiple) == 0, f"{value} is no multiple of {multiple}"
    dtype = tl.str_to_ty(name, None)
    data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _convert(value, to):
    raw = torch.from_numpy(value.data.flatten().view(np.uint8))
    converted = raw.view(_DTYPES[value.dtype.scalar]).to(_DTYPES[to]).view(torch.uint8).numpy()
    data = converted.view(interpreter._get_np_dtype(to)).reshape(value.data.shape)
    return interpreter.TensorHandle(data, to)
