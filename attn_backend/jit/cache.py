"""Keep cubins on disk, under a hash of all that went into them."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from functools import cache
from pathlib import Path

from attn_backend.jit import compiler
from attn_backend.jit.source import Source, digest

CACHE_VARIABLE = "ATTN_BACKEND_CACHE"

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger(__name__)


def directory() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attn_backend")


def cubin(source: Source, arch: str) -> bytes:
    """Fetch or compile. A damaged entry or a failing disk costs only time."""
    inputs = (source, digest(), compiler.version(arch), compiler.options(arch))
    path = directory() / f"{source.symbol}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
    entry = _read(path)  # any cause of a slowdown, a zero byte, and the cubin
    if entry is None:
        compiled = compiler.compile_source(source, arch)
        entry = compiled.slowdown.encode() + b"\0" + compiled.cubin
        try:
            _write(path, entry)
        except OSError as error:
            _warn_unwritable(path.parent, error.strerror)
    slowdown, _, image = entry.partition(b"\0")
    if slowdown:
        _warn_slow(slowdown.decode())
    return image


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # An entry is code that we will run, so another user's does not count.
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            checksum, entry = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return entry if hashlib.sha256(entry).digest() == checksum else None


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(hashlib.sha256(entry).digest() + entry)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@cache
def _warn_slow(cause: str) -> None:
    _log.warning(
        "attn_backend uses a slower prefill kernel, since %s. For full speed, install a build of "
        "PyTorch for CUDA 12.8, 12.9 or 13.0.",
        cause,
    )


@cache
def _warn_unwritable(folder: Path, cause: str | None) -> None:
    _log.warning(
        "attn_backend cannot keep compiled kernels in %s (%s), so every start compiles them. "
        "Set %s to a folder that you can write to.",
        folder,
        cause,
        CACHE_VARIABLE,
    )
