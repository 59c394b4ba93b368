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
    path = directory() / f"{source.entry}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
    image = _read(path)
    if image is None:
        image = compiler.compile_source(source, arch).cubin
        try:
            _write(path, image)
        except OSError as error:
            _warn_once(path.parent, error.strerror)
    return image


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # An entry is code that we will run, so another user's does not count.
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            checksum, image = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return image if hashlib.sha256(image).digest() == checksum else None


def _write(path: Path, image: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(hashlib.sha256(image).digest() + image)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    _log.warning(
        "attn_backend cannot keep compiled kernels in %s (%s), so every start compiles them. "
        "Set %s to a folder that you can write to.",
        folder,
        cause,
        CACHE_VARIABLE,
    )
