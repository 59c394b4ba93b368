import os
import random

import pytest
import torch

from attn_backend import kept_plans, replays
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import families_on
from tests.cards import CARDS
from tests.emulator import emulating
from tests.toolchains import use_nvrtc

KERNEL_SUITES = ("families", "gpu")
KERNEL_TIMEOUT_S = 45
EMULATED_MULTIPROCESSORS = (3, 4, 5, 6, 20)  # Twenty give even a short request KV splits.
ON_REQUEST = ("sanitizer", "exhaustive")
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ

if IS_WORKER:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--nvrtc", metavar="DIR", help="compile with the NVRTC 12 installed in DIR")


def pytest_configure(config):
    if folder := config.getoption("nvrtc"):
        use_nvrtc(pytest.MonkeyPatch(), folder)


@pytest.hookimpl(tryfirst=True)  # Ahead of xdist, which reads the groups.
def pytest_collection_modifyitems(config, items):
    """`gpu` needs any card, and `gpu(family=...)` one that the family runs on."""
    has_card = torch.cuda.device_count() > 0
    for item in items:
        # For `--dist loadgroup`: a file's tests share compiles, and the engine's share launches.
        folder = item.path.parent.name
        launched_together = folder == "engine" and not hasattr(item.module, "RELEASE")
        item.add_marker(pytest.mark.xdist_group(folder if launched_together else item.path.stem))
        for name in ON_REQUEST:
            if item.get_closest_marker(name) and name not in config.option.markexpr:
                item.add_marker(pytest.mark.skip(reason=f"runs only with -m {name}"))
        if not item.get_closest_marker("gpu"):
            continue
        if not has_card:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif folder in KERNEL_SUITES and not item.get_closest_marker("timeout"):
            # A signal cannot interrupt the wait for a hung kernel; a thread ends the process.
            seconds = config.getoption("timeout") or KERNEL_TIMEOUT_S
            item.add_marker(pytest.mark.timeout(seconds, method="thread"))


def _target_of(request):
    return request.getfixturevalue("target") if "target" in request.fixturenames else None


@pytest.fixture(autouse=True)
def _kept_plans(request, monkeypatch):
    """A test starts with none. A card's stand-in keeps them, as the card's default stream does."""
    kept_plans._kept.by_kind.clear()
    kept_plans._kept.by_problem.clear()
    replays._kept.recordings.clear()
    target = _target_of(request)
    if getattr(target, "emulated_as", None) or getattr(target, "interpreted_as", None):
        monkeypatch.setattr(kept_plans, "may_keep", lambda device: True)


@pytest.fixture(autouse=True)
def _emulator(request):
    """The card's size and the order of its threads follow from the test's name."""
    card = getattr(_target_of(request), "emulated_as", None)
    if card is None:
        yield
        return
    name = request.node.name
    multiprocessors = random.Random(name).choice(EMULATED_MULTIPROCESSORS)
    with emulating(card, multiprocessors=multiprocessors, seed=name):
        yield


@pytest.fixture(autouse=True)
def _interpreter(request, monkeypatch):
    target = _target_of(request)
    if getattr(target, "interpreted_as", None):
        pytest.importorskip("triton")
        from tests.triton_interpreter import install

        install(monkeypatch, CARDS[target.interpreted_as], target.step_keys)


@pytest.fixture(autouse=True)
def _working_card(request):
    family = next((m.kwargs["family"] for m in request.node.iter_markers("gpu") if m.kwargs), None)
    if family is not None and family not in families_on(describe(torch.device("cuda", 0))):
        pytest.skip(f"the {family} family does not run on this card")
    yield
    if IS_WORKER and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            # A fault would fail all of this worker's later tests; xdist starts another.
            os._exit(1)
        if torch.cuda.memory_reserved() > 2**30:  # The other workers need room too.
            torch.cuda.empty_cache()
