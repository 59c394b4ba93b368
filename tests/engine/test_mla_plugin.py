"""How one name reaches three backends."""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig

from attn_backend.integrations.vllm import front, register


@pytest.fixture
def selected(monkeypatch):
    """The name of the class that vLLM's CUDA platform picks for a layer."""
    if not torch.cuda.device_count():  # The platform imports this, which needs the driver.
        monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", ModuleType("kernels"))
    platform = import_module("vllm.platforms.cuda").CudaPlatformBase
    monkeypatch.setattr(platform, "get_device_capability", lambda: DeviceCapability(9, 0))

    def select(**features):
        layer = AttentionSelectorConfig(576, torch.bfloat16, "auto", 16, **features)
        return platform.get_attn_backend_cls(register(), layer).rpartition(".")[2]

    return select


def test_each_layer_gets_its_own_kind_of_backend(selected):
    assert selected(use_mla=True) == "MlaBackend"
    assert selected() == "Backend"
    assert selected(use_dcp=True, has_sink=True) == "ShardedBackend"
    assert selected(use_dcp=True, use_mla=True) == "MlaBackend"
    assert front.Front.full_cls_name() == (front.__name__, "Front")


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ({"use_dcp": True, "has_sliding_window": True}, "cannot shard a sliding window"),
        ({"use_dcp": True, "use_batch_invariant": True}, "how its prompt was chunked"),
        ({"use_dcp": True, "attn_type": "encoder_decoder"}, "encoder_decoder attention"),
        ({"use_mla": True, "use_sparse": True, "use_batch_invariant": True}, "invarian"),
        ({"use_mla": True, "has_sliding_window": True}, "window not supported with MLA"),
        ({"use_mla": True, "use_pcp": True}, "PCP not supported with MLA"),
    ],
)
def test_what_is_not_served_is_refused_with_the_way_out(selected, features, cause):
    with pytest.raises(ValueError, match=f"{cause}.*drop --attention-backend"):
        selected(**features)


def test_rocm_refuses_the_layers_that_it_would_give_the_ordinary_backend(selected, monkeypatch):
    monkeypatch.setattr(front, "current_platform", SimpleNamespace(is_rocm=lambda: True))
    assert selected() == "Front"
    with pytest.raises(ValueError, match="on ROCm"):
        selected(use_mla=True)
