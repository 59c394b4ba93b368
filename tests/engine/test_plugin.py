"""The plugin's decisions for settings and cards that no engine here can run."""

import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import CUDAGraphMode

from attn_backend.integrations import vllm as plugin
from attn_backend.integrations.vllm import support
from attn_backend.integrations.vllm.backend import Backend
from attn_backend.integrations.vllm.compare import agreement
from attn_backend.integrations.vllm.reservation import stand_in_plans
from attn_backend.integrations.vllm.settings import engine_settings
from attn_backend.spec import FP8, Card, Problem
from tests.cards import CARDS

CPU = torch.device("cpu")
H100 = Card(vendor="nvidia", name="H100", capability=(9, 0))
PROBLEM = Problem(
    q_heads=8,
    kv_heads=2,
    head_size=64,
    value_size=64,
    q_dtype=torch.bfloat16,
    kv_dtype=torch.bfloat16,
    out_dtype=torch.bfloat16,
    page_size=16,
    window=(-1, 0),
)


def engine_config(mode="FULL_AND_PIECEWISE", *, drafts=0, adaptive=False, microbatches=1):
    speculation = SimpleNamespace(
        num_speculative_tokens=drafts,
        max_num_new_slots_for_drafting=0,
        enable_adaptive_verification=adaptive,
    )
    return SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_seqs=8, max_num_batched_tokens=64),
        compilation_config=SimpleNamespace(
            cudagraph_mode=CUDAGraphMode[mode], max_cudagraph_capture_size=32
        ),
        speculative_config=speculation if drafts else None,
        parallel_config=SimpleNamespace(use_ubatching=microbatches > 1, num_ubatches=microbatches),
        cache_config=SimpleNamespace(
            enable_extensible_kv_cache=False,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=None,
            block_size=16,
        ),
        additional_config={},
    )


def chosen_bounds(config, longest_queries):
    offered = engine_settings(config, CPU).step_limits
    return [
        next(limits.query_len for limits in offered if longest <= (limits.query_len or longest))
        for longest in longest_queries
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        pytest.param(engine_config(), [1, None, None, None], id="plain"),
        pytest.param(engine_config(drafts=3), [1, 4, 4, None], id="drafts"),
        pytest.param(engine_config(drafts=3, adaptive=True), [4, 4, 4, None], id="adaptive"),
        pytest.param(engine_config(drafts=3, microbatches=2), [4, 4, 4, None], id="microbatches"),
        pytest.param(engine_config("FULL", drafts=3), [None] * 4, id="mixed-graphs"),
    ],
)
def test_steps_that_share_a_graph_share_a_plan(config, expected):
    assert chosen_bounds(config, [1, 2, 4, 5]) == expected


def test_batch_invariance_sends_every_step_through_one_plan(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert chosen_bounds(engine_config(), [1, 64]) == [None, None]


@pytest.mark.parametrize(("drafts", "rows"), [(0, 64), (15, 8 * 16)])
def test_every_plan_takes_as_many_rows_as_padding_or_drafts_can_make(drafts, rows):
    offered = engine_settings(engine_config(drafts=drafts), CPU).step_limits
    assert {limits.tokens for limits in offered} == {rows}


class StubImpl:
    def problem(self, layer, page_size):
        return replace(PROBLEM, window=layer.window, page_size=page_size)


def held_while_profiling(config, windows):
    layers = [
        SimpleNamespace(index=index, window=window, impl=StubImpl())
        for index, window in enumerate(windows)
    ]
    config.compilation_config.static_forward_context = dict(enumerate(layers))
    plans = [stand_in_plans(layer, config, CPU) for layer in layers]
    return [plan.problem.window for held in plans for plan in held]


def test_the_memory_profile_sees_the_plans_of_every_cache_group():
    local, full = (127, 0), (-1, 0)
    held = held_while_profiling(engine_config(), [local, local, full] * 2)
    groups, plans_per_group = {local: 2, full: 1}, 2
    assert {window: held.count(window) // plans_per_group for window in groups} == groups


def test_a_cache_sized_after_warm_up_needs_no_stand_ins():
    config = engine_config()
    config.cache_config.enable_extensible_kv_cache = True
    assert held_while_profiling(config, [(-1, 0)]) == []


@pytest.fixture
def family_on(monkeypatch):
    def serve(card):
        monkeypatch.setattr(support, "describe", lambda device: card)
        return support.serving_family(PROBLEM, torch.device("cuda", 0)).name

    return serve


def test_an_h100_is_served_by_hopper(family_on):
    assert family_on(H100) == "hopper"


def test_a_gpu_refuses_what_only_the_torch_family_could_serve(family_on):
    with pytest.raises(ValueError, match=r"on K80 .*hopper: it needs .*drop --attention-backend"):
        family_on(Card(vendor="nvidia", name="K80", capability=(3, 7)))


def test_a_gpu_refuses_the_torch_family_even_when_it_is_forced(family_on, monkeypatch):
    monkeypatch.setenv("ATTN_BACKEND_KERNEL", "torch")
    with pytest.raises(ValueError, match="ATTN_BACKEND_KERNEL=torch"):
        family_on(H100)


def fp8_layer(monkeypatch, card):
    """One of our layers with an FP8 cache, and the key of vLLM's compile cache once it exists."""
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    from attn_backend.integrations.vllm.layer import Layer

    monkeypatch.setattr(support, "describe", lambda device: card)
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        return Layer(8, 64, 0.125, kv_cache_dtype="fp8"), config.compile_factors()["additional"]


def test_cards_that_differ_in_quantising_q_share_no_compiled_graph(monkeypatch):
    on_h100, h100_key = fp8_layer(monkeypatch, H100)
    on_a100, a100_key = fp8_layer(monkeypatch, CARDS["sm_80"])
    assert on_h100.supports_quant_query_input and not on_a100.supports_quant_query_input
    assert h100_key != a100_key


def test_a_model_may_quantise_q_itself(monkeypatch):
    impl, _ = fp8_layer(monkeypatch, CARDS["sm_80"])
    scales = {name: torch.ones(()) for name in ("_q_scale", "_k_scale", "_v_scale")}
    layer = SimpleNamespace(head_size_v=64, kv_sharing_target_layer_name=None, **scales)
    monkeypatch.setattr("attn_backend.integrations.vllm.layer.stand_in_plans", lambda *_: [])
    assert impl.scoring(layer, None).q_descale is None

    out = torch.empty(1, 8, 64, dtype=torch.bfloat16)
    impl.forward(layer, out.to(FP8), None, None, None, None, out)
    assert impl.problem(layer, 16).q_dtype == FP8
    assert impl.scoring(layer, None).q_descale is layer._q_scale


def fast_prefill(mode, breakable):
    config = engine_config(mode)
    config.model_config = None
    config.cache_config.kv_sharing_fast_prefill = True
    config.compilation_config.use_breakable_cudagraph = breakable
    return config


def test_fast_prefill_is_refused_only_where_a_breakable_graph_would_hold_a_prefill():
    support.check_settings(fast_prefill("FULL_DECODE_ONLY", breakable=True))
    support.check_settings(fast_prefill("FULL_AND_PIECEWISE", breakable=False))
    with pytest.raises(ValueError, match=r"wrong logits .* set cudagraph_mode to FULL_DECODE_ONLY"):
        support.check_settings(fast_prefill("FULL_AND_PIECEWISE", breakable=True))


ON_ROCM = """
import sys
from types import SimpleNamespace
from unittest import mock

sys.modules.update(cuda=None, nvidia=None)  # Importing either now fails.
import torch

from attn_backend.integrations.vllm import register

backend = register().get_class()
backend.get_impl_cls(), backend.get_builder_cls()

from attn_backend.integrations.vllm.support import serving_family
from attn_backend.spec import FP8_FNUZ, Problem

mi300x = SimpleNamespace(
    name="MI300X", gcnArchName="gfx942:sramecc+", major=9, minor=4,
    multi_processor_count=304, shared_memory_per_block=65536,
)
with (
    mock.patch("torch.version.hip", "7.0"),
    mock.patch("torch.cuda.get_device_properties", return_value=mi300x),
):
    for dtype in (torch.bfloat16, FP8_FNUZ):
        problem = Problem(
            q_heads=8, kv_heads=2, head_size=128, value_size=128, page_size=16,
            q_dtype=dtype, kv_dtype=dtype, out_dtype=torch.bfloat16,
        )
        print(serving_family(problem, torch.device("cuda", 0)).name)
"""


def test_on_rocm_the_plugin_imports_with_no_cuda_package_and_selects_triton():
    output = subprocess.check_output([sys.executable, "-c", ON_ROCM], text=True)
    assert output.split()[-2:] == ["triton", "triton"]


def test_the_name_reaches_a_process_that_has_loaded_no_plugins():
    member = plugin.register()
    assert plugin.register() is member
    unpickle = "import pickle, sys; sys.stderr.write(pickle.load(sys.stdin.buffer).name)"
    child = subprocess.run(
        [sys.executable, "-c", unpickle], input=pickle.dumps(member), capture_output=True
    )
    assert child.stderr.decode().endswith(plugin.NAME)
    assert child.returncode == 0


def test_the_cpu_platform_is_off_unless_asked_for(monkeypatch):
    monkeypatch.delenv(plugin.CPU_SWITCH, raising=False)
    assert plugin.cpu_platform() is None


def test_compare_knows_the_error_of_each_cache_format():
    assert set(Backend.supported_kv_cache_dtypes) - {"auto"} <= agreement.EXPLAINED.keys()
