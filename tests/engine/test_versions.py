"""Which releases of vLLM get the backend, and what the others are told."""

import sys
from unittest import mock

import pytest

pytest.importorskip("vllm")

from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu.model_states.interface import ModelState

from attn_backend.integrations import vllm as plugin
from attn_backend.integrations.vllm import hooks, untested, versions


@pytest.fixture
def on_vllm(monkeypatch):
    """Load the plugin as if on that release. Returns the class path, and whether it hooked in."""

    def load(version, opt_in=False):
        monkeypatch.setattr(versions, "installed", lambda: version)
        monkeypatch.setenv(versions.OPT_IN, str(int(opt_in)))
        with (
            mock.patch.object(hooks, "install") as install,
            mock.patch.object(plugin, "_register_name", lambda path: path.rpartition(".")[2]),
        ):
            return plugin.register(), install.called

    untested._checked_front.cache_clear()
    return load


@pytest.mark.parametrize("version", ["0.34.0", "0.34.2", "0.35.1.post1", "0.35.10+cu129"])
def test_patch_releases_and_local_builds_are_served(on_vllm, version):
    assert on_vllm(version) == ("Front", True)


@pytest.mark.parametrize("version", ["0.36.0", "0.100.0", "1.0.0", "0.35.1rc1.dev7+g1a2b3c", "dev"])
def test_a_newer_vllm_is_left_alone_and_its_refusal_names_the_opt_in(on_vllm, version):
    assert on_vllm(version) == ("CheckedFront", False)
    with pytest.raises(RuntimeError, match=f"0.34 and 0.35.*set {versions.OPT_IN}=1"):
        _ = untested.CheckedFront


@pytest.mark.parametrize("version", ["0.33.1", "0.4.0", "0.19.0"])
def test_an_older_vllm_has_no_opt_in(on_vllm, version):
    assert on_vllm(version, opt_in=True) == ("CheckedFront", False)
    with pytest.raises(RuntimeError, match=f"this is {version}.*pip install") as refusal:
        _ = untested.CheckedFront
    assert versions.OPT_IN not in str(refusal.value)


def test_the_installed_release_has_every_listed_hook(on_vllm):
    assert on_vllm("0.36.0", opt_in=True) == ("CheckedFront", True)
    assert untested.CheckedFront.get_name() == plugin.NAME


def test_the_opt_in_lists_all_that_has_changed(on_vllm, monkeypatch):
    monkeypatch.setattr(ModelState, "add_request", lambda self, new_req_data: None)
    monkeypatch.delattr(ModelState, "remove_request")
    monkeypatch.setitem(sys.modules, "vllm.entrypoints.openai.responses.protocol", None)
    monkeypatch.setitem(sys.modules, "attn_backend.integrations.vllm.mla.backend", None)
    fields = {"vllm.v1.attention.backend:CommonAttentionMetadata": ("seq_lens", "lengths")}
    monkeypatch.setattr(versions, "RELIED_ON", versions.RELIED_ON | fields)
    assert not hasattr(CommonAttentionMetadata, "lengths")
    on_vllm("0.36.0", opt_in=True)
    with pytest.raises(RuntimeError) as refusal:
        _ = untested.CheckedFront
    faults = str(refusal.value).split("\n- ")[1:]
    expected = [
        "ResponsesRequest cannot be imported",
        "add_request takes (new_req_data), and not (req_index, new_req_data)",
        "remove_request is gone",
        "lengths is gone",
        "mla.backend",
    ]
    assert [sum(text in fault for fault in faults) for text in expected] == [1] * len(faults)


@pytest.mark.parametrize("version", ["0.35.1", "0.36.0"])
def test_nothing_is_wrapped_if_a_wrapped_method_has_changed(on_vllm, monkeypatch, version):
    monkeypatch.setattr(EngineCore, "preprocess_add_request", lambda self, requests: None)
    assert on_vllm(version, opt_in=True) == ("CheckedFront", False)
    with pytest.raises(RuntimeError, match=r"preprocess_add_request takes \(requests\)"):
        _ = untested.CheckedFront


def test_a_vllm_with_another_registry_only_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(versions, "installed", lambda: "0.99.0")
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    assert plugin.register() is None
    assert "this is 0.99.0" in caplog.text
