"""Keep compiled kernels on disk, under a hash of all that went into them."""

from __future__ import annotations

import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from attn_backend.jit import compiler
from attn_backend.jit.source import Source, digest

CACHE_VARIABLE = "ATTN_BACKEND_CACHE"

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_publishing: list[set[Path]] = []
_log = logging.getLogger(__name__)


def directory() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attn_backend")


def cubin(source: Source, arch: str) -> bytes:
    def build() -> bytes:
        compiled = compiler.compile_source(source, arch)
        return compiled.slowdown.encode() + b"\0" + compiled.cubin

    inputs = (source, digest(source.file), compiler.version(arch), compiler.options(arch))
    slowdown, _, image = fetch(source.symbol, inputs, build).partition(b"\0")
    if slowdown:
        _warn_slow(slowdown.decode())
    return image


def fetch(name: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """Read what `build` made of `inputs`, or call it. A damaged entry or disk costs only time."""
    path = directory() / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
    entry = _read(path)
    if entry is None:
        entry = build()
        try:
            _write(path, entry)
        except OSError as error:
            _warn_unwritable(path.parent, error.strerror)
    for paths in _publishing:
        paths.add(path)
    return entry


@contextmanager
def published() -> Iterator[set[Path]]:
    """Let every user read the entries fetched within, or raise OSError. Yields their paths."""
    folder = directory()
    for missing in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
        missing.mkdir(exist_ok=True)
        _permit(missing, 0o055)
    paths: set[Path] = set()
    _publishing.append(paths)
    try:
        yield paths
    finally:
        _publishing.pop()
    for path in paths:
        if _read(path) is None:
            raise OSError(f"{path} could not be written")
        _permit(path, 0o044)
    _permit(folder, 0o055)


def _permit(path: Path, bits: int) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & bits != bits:
        path.chmod(mode | bits)


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                _warn_untrusted(path.parent)
                return None
            checksum, entry = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return entry if _checksum(path, entry) == checksum else None


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code that we will run, so it must be this user's, or one only root can edit."""
    return status.st_uid == os.getuid() or (status.st_uid == 0 and not status.st_mode & 0o022)


def _checksum(path: Path, entry: bytes) -> bytes:
    """Of the name too, since whoever can write to the folder can rename root's entries."""
    return hashlib.sha256(path.name.encode() + entry).digest()


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, entry) + entry)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@cache
def _warn_untrusted(folder: Path) -> None:
    _log.warning(
        "attn_backend compiles kernels again, since other users could have changed those in %s. "
        "Fill it as this user, or as root with nobody else allowed to write to its files.",
        folder,
    )


@cache
def _warn_slow(cause: str) -> None:
    _log.warning(
        "attn_backend uses a slower kernel, since %s. For full speed, install a build of "
        "PyTorch for CUDA 12.8, 12.9 or 13.0.",
        cause,
    )


@cache
def _warn_unwritable(folder: Path, cause: str | None) -> None:
    _log.warning(
        "attn_backend cannot keep compiled kernels in %s (%s), so every start compiles them. "
        "Set %s to a folder that you can write to, or fill it with `attn-backend warm`.",
        folder,
        cause,
        CACHE_VARIABLE,
    )
