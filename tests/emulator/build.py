"""Compile the runtime and the kernels with g++, and keep them under a hash of their text."""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from attn_backend.jit import cache as disk_cache
from attn_backend.jit.source import CSRC
from tests.emulator.translate import TranslationError, has_static_shared, translate

HERE = Path(__file__).parent

_EXTENSIONS = ("avx2", "fma", "f16c")
_COMMON = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", *(f"-m{x}" for x in _EXTENSIONS)]
_RUNTIME = ["-O3", "-fno-semantic-interposition", "-fcf-protection=none", "-Wall"]
_KERNEL = [
    # A collective is known by its return address, so the optimiser must not duplicate one.
    *("-O1", "-fno-thread-jumps", "-fno-tree-ch"),
    *("-g1", "-w", "-fwrapv", "-ffp-contract=off", "-fvisibility=hidden", "-fno-gnu-unique"),
    # The handlers are in runtime/faults.cpp.
    *("-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all"),
]


class BuildError(RuntimeError):
    pass


@cache
def unavailable():
    """Why this machine cannot emulate, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulator needs Linux on x86-64"
    if not set(_EXTENSIONS) <= set(Path("/proc/cpuinfo").read_text().split()):
        return "the emulator needs a CPU with AVX2"
    return None if shutil.which("g++") else "the emulator needs g++"


@cache
def runtime():
    """The path of the library that every kernel calls."""
    sources = sorted(HERE.glob("runtime/*.cpp"))
    texts = [path.read_text() for path in sorted(HERE.glob("runtime/*"))]
    path = _cached("runtime", texts, _RUNTIME)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _gxx(*_RUNTIME, "-shared", *sources, "-o", f"{folder}/runtime.so")
            os.replace(f"{folder}/runtime.so", path)
    return path


def kernel(text, symbol, config):
    """The path of a library whose `emulator_entry` describes the kernel `symbol` of `text`."""
    # The folder's name reaches the preprocessed text, so it must depend on the content alone.
    config_folder = _cached("config", config).with_suffix("")
    config_folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=config_folder.parent) as folder:
        Path(folder, "config.cuh").write_text(config)
        os.replace(f"{folder}/config.cuh", config_folder / "config.cuh")
        includes = (f"-I{include}" for include in (HERE, CSRC, config_folder))
        cuda = _gxx("-E", *includes, "-include", "device/cuda.h", "-xc++", "-", text=text)
        try:
            code = translate(cuda)
        except TranslationError as error:
            raise BuildError(str(error)) from None
        code += (
            'extern "C" [[gnu::visibility("default")]] const emu::Entry emulator_entry = '
            f"emu::entry<{symbol}>({int(has_static_shared(cuda))});\n"
        )
        path = _cached(symbol, code, _KERNEL, runtime())
        if not path.exists():
            # Linking is a step of its own, or g++ would bring in the sanitizer's library.
            _gxx(*_KERNEL, "-c", "-xc++-cpp-output", "-", "-o", f"{folder}/kernel.o", text=code)
            _gxx("-shared", f"{folder}/kernel.o", runtime(), "-o", f"{folder}/kernel.so")
            os.replace(f"{folder}/kernel.so", path)
    return path


def _cached(name, *inputs):
    folder = disk_cache.directory() / "emulator"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    digest = hashlib.sha256(repr((_COMMON, inputs)).encode()).hexdigest()[:24]
    return folder / f"{name}-{digest}.so"


def _gxx(*arguments, text=None):
    done = subprocess.run(["g++", *_COMMON, *arguments], input=text, text=True, capture_output=True)
    if done.returncode:
        raise BuildError(f"g++ failed:\n{done.stderr[:6000]}")
    return done.stdout
