"""Build one rank's model and drafter as vLLM does, but with no weights and no other ranks."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  It patches what the model runner imports by name.
from torch.overrides import TorchFunctionMode
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.cpu.model_runner import CPUModelRunner

LOAD_FORMAT = "attn_backend_shapes"

_ALLOCATORS = (torch.empty, torch.empty_like, torch.zeros)
_LEAST_WEIGHT = 2**16  # elements


class _Weightless(TorchFunctionMode):
    """Weights go on the meta device. Not all tensors can: models read some, as ALiBi's slopes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATORS:
            shape_only = func(*args, **kwargs | {"device": "meta", "pin_memory": False})
            if shape_only.numel() >= _LEAST_WEIGHT:
                return shape_only
        return func(*args, **kwargs)


@register_model_loader(LOAD_FORMAT)
class _ShapesLoader(DummyModelLoader):
    def load_model(self, vllm_config: VllmConfig, model_config: Any, prefix: str = "") -> Any:
        if vllm_config.quant_config is not None:
            _leave_weights_unquantised(type(vllm_config.quant_config))
        with set_default_torch_dtype(model_config.dtype), _Weightless():
            return initialize_model(vllm_config, model_config=model_config, prefix=prefix)


@contextmanager
def built(config: VllmConfig) -> Iterator[torch.nn.Module]:
    """Yields the model. Within it, `config` is current, and lists the layers."""
    with set_current_vllm_config(config), _as_first_rank(config):
        runner = CPUModelRunner(config, torch.device("cpu"))
        runner.load_model()
        yield runner.get_model()


def _leave_weights_unquantised(quantisation: Any) -> None:
    """Their kernels need the card. The rest of the scheme stays, since it may set the cache's."""
    method_of = quantisation.get_quant_method

    def for_attention_only(self: Any, layer: Any, prefix: str) -> Any:
        if isinstance(layer, AttentionLayerBase):
            return method_of(self, layer, prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    quantisation.get_quant_method = for_attention_only


@contextmanager
def _as_first_rank(config: VllmConfig) -> Iterator[None]:
    """Groups of one process that report their real sizes, which is all that layers ask of them."""
    parallel = config.parallel_config
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # An image build may have no other.
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        distributed.get_tp_group().world_size = parallel.tensor_parallel_size
        distributed.get_dcp_group().world_size = parallel.decode_context_parallel_size
        yield
