"""The cache of compiled kernels is disposable: whatever befalls it costs a compile at most."""

import errno
import os
import stat
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from attn_backend.jit import cache, compiler
from attn_backend.kernels.cuda.sm90.target import ARCH
from attn_backend.kernels.cuda.variant import cache_write_source

SOURCE = cache_write_source(torch.bfloat16, torch.bfloat16, 90)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    seen, real = [], compiler.compile_source

    def compile_source(source, arch):
        seen.append(source)
        return real(source, arch)

    monkeypatch.setattr(compiler, "compile_source", compile_source)
    return seen


def fetch(source=SOURCE):
    return cache.cubin(source, ARCH)


def test_a_second_fetch_reads_a_private_entry(folder, compiles):
    assert fetch() == fetch()
    assert compiles == [SOURCE]
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]


def test_a_truncated_entry_is_compiled_again_and_mended(folder, compiles):
    image = fetch()
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert fetch() == image == fetch()
    assert len(compiles) == 2


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(cache, "digest", "other"), (compiler, "version", (99, 0)), (os, "getuid", 2**20)],
    ids=["source", "nvrtc", "user"],
)
def test_an_entry_from_elsewhere_is_not_used(folder, compiles, monkeypatch, module, name, value):
    fetch()
    monkeypatch.setattr(module, name, lambda *_: value)
    fetch()
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_written_costs_one_warning(folder, caplog):
    folder.write_text("a file is in the way")
    assert fetch().startswith(b"\x7fELF") and fetch().startswith(b"\x7fELF")
    assert [cache.CACHE_VARIABLE in record.getMessage() for record in caplog.records] == [True]


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert fetch().startswith(b"\x7fELF")
    assert list(folder.iterdir()) == [] and "No space left" in caplog.text


def test_eight_processes_at_once_agree_and_leave_one_entry(folder):
    with ProcessPoolExecutor(8, get_context("fork")) as pool:
        images = set(pool.map(cache.cubin, [SOURCE] * 8, [ARCH] * 8))
    assert images == {fetch()} and len(list(folder.iterdir())) == 1


def test_a_process_killed_while_writing_leaves_no_entry(folder, compiles):
    def die_before_the_rename():
        os.replace = lambda *_: os.kill(os.getpid(), 9)
        fetch()

    child = get_context("fork").Process(target=die_before_the_rename)
    child.start()
    child.join()
    assert child.exitcode == -9
    assert fetch().startswith(b"\x7fELF") and compiles == [SOURCE]
