"""The wraps of vLLM's internals: what they rest on, and cases that no engine here produces."""

import inspect
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor

from attn_backend.integrations import vllm as plugin
from attn_backend.integrations.vllm import hooks, scale_factor


class Config:
    def __init__(self, backend):
        self.attention_config = SimpleNamespace(backend=backend, backend_per_kind={})
        self.additional_config, self.instance_id = {}, "first"


def received_by_the_core(backend, factor, core=None, **fields):
    """As from a front end that bypasses `InputProcessor`, with block hashes of its own."""
    request = EngineCoreRequest(
        request_id="0",
        prompt_token_ids=[1, 2],
        mm_features=None,
        sampling_params=SamplingParams(extra_args={scale_factor.KEY: factor}),
        pooling_params=None,
        arrival_time=0.0,
        lora_request=None,
        cache_salt="mine",
        data_parallel_rank=None,
        block_hashes=[b"hash"],
        **fields,
    )
    core = core or SimpleNamespace(vllm_config=Config(backend))
    return hooks._salt_request(lambda core, request: request, core, request)


def test_a_front_ends_hashes_are_dropped_with_the_salt_that_made_them():
    scaled, plain = (received_by_the_core(plugin.register(), factor) for factor in (2, 1))
    assert (plain.cache_salt, plain.block_hashes) == ("mine", [b"hash"])
    assert scaled.cache_salt != "mine"
    assert scaled.block_hashes is None


@pytest.mark.parametrize(("factor", "fields"), [(0, {}), (2, {"resumable": True})])
def test_the_core_rejects_what_no_front_end_checked(factor, fields):
    with pytest.raises(VLLMValidationError, match=scale_factor.KEY):
        received_by_the_core(plugin.register(), factor, **fields)


def test_the_core_remembers_a_foreign_layer_when_vllm_renews_its_instance_id():
    config = Config(plugin.register())
    core = SimpleNamespace(
        vllm_config=config,
        collective_rpc=lambda method: ["a foreign layer"] if method is hooks._carry_factors else [],
    )
    hooks._start_workers(lambda core, config: None, core, config)
    config.instance_id = "second"
    with pytest.raises(VLLMValidationError, match="a foreign layer"):
        received_by_the_core(None, 2, core)


def test_the_core_leaves_another_backends_requests_alone():
    request = received_by_the_core(AttentionBackendEnum.FLASH_ATTN, 2)
    assert (request.cache_salt, request.block_hashes) == ("mine", [b"hash"])


@pytest.mark.parametrize(
    ("method", "leading"),
    [
        (lambda: InputProcessor.process_inputs, ["self", "request_id", "prompt", "params"]),
        (lambda: EngineCore._initialize_kv_caches, ["self", "vllm_config"]),
        (lambda: EngineCore.preprocess_add_request, ["self", "request"]),
    ],
)
def test_vllm_still_has_the_methods_that_are_wrapped(method, leading):
    plugin.register()
    assert method().__code__.co_filename == hooks.__file__
    assert list(inspect.signature(method()).parameters)[: len(leading)] == leading


def test_streamed_input_still_announces_itself_by_keyword():
    from vllm.v1.engine.async_llm import AsyncLLM

    assert "resumable=True" in inspect.getsource(AsyncLLM)


def test_gemma_4_can_still_keep_its_full_layers_causal_within_images():
    from vllm.forward_context import override_forward_context
    from vllm.model_executor.models.gemma4_mm import Gemma4ForConditionalGeneration as Gemma4

    from attn_backend.integrations.vllm.layer import Step

    steps = {f"model.layers.{index}.attn": Step({}, mm_prefix_range="spans") for index in (0, 1)}
    model = SimpleNamespace(_full_attn_layer_idxs={1})
    with override_forward_context(SimpleNamespace(attn_metadata=steps)):
        Gemma4._clear_mm_prefix_for_full_attn_layers(model)
    assert [step.mm_prefix_range for step in steps.values()] == ["spans", None]
