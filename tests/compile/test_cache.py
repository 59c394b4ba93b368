"""The cache of compiled kernels is disposable: whatever befalls it costs a compile at most."""

import errno
import os
import stat
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch

from attn_backend.jit import cache, compiler, source
from attn_backend.kernels.cuda.sm90.target import ARCH
from attn_backend.kernels.cuda.variant import cache_write_source
from tests.cards import CARDS

NOBODY = 65534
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
    [(cache, "digest", "other"), (compiler, "version", (99, 0))],
    ids=["source", "nvrtc"],
)
def test_an_entry_from_elsewhere_is_not_used(folder, compiles, monkeypatch, module, name, value):
    fetch()
    monkeypatch.setattr(module, name, lambda *_: value)
    fetch()
    assert len(compiles) == 2


@pytest.mark.parametrize(
    ("owner", "mode", "trusted"),
    [(0, 0o644, True), (0, 0o664, False), (0, 0o646, False), (2**21, 0o644, False)],
)
def test_another_users_entry_counts_only_if_root_alone_can_change_it(
    folder, compiles, monkeypatch, caplog, owner, mode, trusted
):
    fetch()
    status = SimpleNamespace(st_uid=owner, st_mode=mode)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: 2**20)
        patch.setattr(os, "fstat", lambda descriptor: status)
        fetch()
    assert len(compiles) == 2 - trusted
    assert ("other users could have changed" in caplog.text) != trusted


def test_an_entry_under_another_name_is_not_used(folder):
    cache.fetch("first", (), lambda: b"1")
    cache.fetch("second", (), lambda: b"2")
    first, second = sorted(folder.iterdir())
    first.replace(second)
    assert cache.fetch("second", (), lambda: b"2") == b"2"


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_what_root_publishes_serves_a_user_who_cannot_write(monkeypatch, compiles, caplog):
    def serve():
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        assert not os.access(cache.directory(), os.W_OK)
        assert fetch() == image and compiles == [SOURCE] and not caplog.records

    with tempfile.TemporaryDirectory() as top:  # Only its owner can enter pytest's.
        os.chmod(top, 0o755)
        monkeypatch.setenv(cache.CACHE_VARIABLE, f"{top}/new/kernels")
        umask = os.umask(0o077)
        try:
            with cache.published():
                image = fetch()
        finally:
            os.umask(umask)
        child = get_context("fork").Process(target=serve)
        child.start()
        child.join()
    assert child.exitcode == 0


def test_publishing_opens_an_earlier_private_entry(folder):
    fetch()
    with cache.published():
        fetch()
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o755, 0o644]


def test_publishing_fails_if_an_entry_was_not_written(folder):
    folder.write_text("a file is in the way")
    with pytest.raises(OSError, match="could not be written"), cache.published():
        fetch()


def test_a_triton_kernel_comes_back_from_a_moved_folder(folder, monkeypatch):
    triton = pytest.importorskip("triton")
    from attn_backend.kernels.triton import launch, variants

    source = variants.write_source(torch.float16, torch.float16, 64, 64, True)
    first = launch.compile_for(source, CARDS["sm_90"])
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(folder.rename(folder.with_name("moved"))))
    monkeypatch.setattr(triton, "compile", lambda *_, **__: pytest.fail("it compiled"))
    again = launch.compile_for(source, CARDS["sm_90"])
    assert again.kernel == first.kernel and again.kernel.startswith(b"\x7fELF")
    assert again.metadata == first.metadata
    with pytest.raises(pytest.fail.Exception):
        launch.compile_for(source, CARDS["sm_80"])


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


def test_a_header_changes_the_digests_of_just_the_kernels_that_include_it(monkeypatch):
    kernels = ("kernels/sm90/prefill.cu", "kernels/planner.cu")
    before = [source.digest(kernel) for kernel in kernels]
    monkeypatch.setitem(source.files(), "ptx/wgmma.cuh", "// Another.")
    monkeypatch.setattr(source, "digest", source.digest.__wrapped__)
    assert [source.digest(kernel) in before for kernel in kernels] == [False, True]
