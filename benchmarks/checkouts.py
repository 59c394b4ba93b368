"""Import another checkout's attn_backend beside our own."""

from __future__ import annotations

import importlib
import re
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

PACKAGE = "attn_backend"


def load_checkout(root: Path) -> ModuleType:
    """The package in `root`, as a copy under a name of its own.

    The package imports itself by name, some of it lazily, and names its torch operators after
    itself. Renaming it in the copy's Python keeps all of that apart from ours, with its own csrc.
    """
    if not (root / PACKAGE / "__init__.py").is_file():
        raise FileNotFoundError(f"{root} holds no {PACKAGE} package; name a checkout's root")
    return _load(root.resolve())


@cache
def _load(root: Path) -> ModuleType:
    site = Path(_site().name)
    name = f"{PACKAGE}_checkout{len(list(site.iterdir()))}"
    shutil.copytree(root / PACKAGE, site / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (site / name).rglob("*.py"):
        path.write_text(re.sub(rf"\b{PACKAGE}\b", name, path.read_text("utf-8")), "utf-8")
    importlib.invalidate_caches()
    return importlib.import_module(name)


@cache
def _site() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    sys.path.append(folder.name)
    return folder
