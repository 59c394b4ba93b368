"""`generate_batch` and the continuous-batching manager, on small seeded models."""

import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from attn_backend.jit import counters
from attn_backend.kernels.selection import KERNEL_VARIABLE
from attn_backend.plan import Plan
from tests.cards import CARDS
from tests.targets import CUDA_FAMILIES, TRITON, TUNED, cards_of, emulated, on

transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching import PagedAttentionCache  # noqa: E402

from attn_backend.integrations.transformers import batching, hooks, paged  # noqa: E402
from tests.hugging_face import batches, small  # noqa: E402
from tests.hugging_face.batches import PADDING, assert_as_eager, generate, prompts  # noqa: E402
from tests.hugging_face.tiny import config_of, tiny_model  # noqa: E402

pytestmark = [
    batches.needs_batching,
    pytest.mark.timeout(120),
    pytest.mark.usefixtures("quick_collections"),
]


def build(name, device="cpu"):
    model = small.build(name, device)
    model.set_attn_implementation("attn_backend")
    return model


def started(model, **changes):
    generation = transformers.GenerationConfig(max_new_tokens=10, eos_token_id=-1, do_sample=False)
    return model.continuous_batching_context_manager(
        generation, continuous_batching_config=batches.settings(**changes)
    )


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma2"])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_gives_eager_attentions_log_probabilities(name, graphs, monkeypatch):
    replays = batches.imitate_graphs(monkeypatch)
    model = build(name)
    outputs = generate(model, prompts(), use_cuda_graph=graphs, **PADDING)
    assert_as_eager(model, outputs, 5)
    assert model.config._attn_implementation == "attn_backend"
    assert len(replays) > 5 if graphs else not replays


@pytest.mark.parametrize(
    "changes",
    [
        {"max_blocks_per_request": 0},
        {"max_blocks_per_request": 3},  # The longest request outgrows the block table.
        {"max_batch_tokens": 128, "max_requests_per_batch": 8},  # No prompt is chunked.
        {"page_size": 5, "num_blocks": 100},
        {"scheduler_type": "prefill_first"},
    ],
    ids=str,
)
def test_the_managers_settings_change_no_result(changes):
    model = build("llama")
    assert_as_eager(model, generate(model, prompts(), **changes), 5)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_samples_of_one_prompt_and_prompts_with_one_prefix_are_right(name):
    model = build(name)
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": 2}
    outputs = generate(model, prompts((3, 20), shared=35), sampling=sampling)
    assert_as_eager(model, outputs, 4)


def test_requests_that_a_full_cache_evicts_are_right(monkeypatch):
    from transformers.generation.continuous_batching.offloading_manager import OffloadingManager

    evictions, evict = [], OffloadingManager.offload_requests
    monkeypatch.setattr(
        OffloadingManager, "offload_requests", lambda self: evictions.append(self) or evict(self)
    )
    model, inputs = build("llama"), prompts((14, 15, 13))
    outputs = generate(model, inputs, 22, num_blocks=5, safety_margin=0)
    assert evictions
    model.set_attn_implementation("eager")
    for prompt, output in zip(inputs, outputs, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=22, do_sample=False)
        assert prompt + output.generated_tokens == expected[0].tolist()


def test_the_manager_streams_and_cancels_while_others_join():
    model, (first, _, second, *_) = build("gpt_oss"), prompts()
    with started(model) as manager:
        endless = manager.add_request(first, max_new_tokens=300, streaming=True)
        assert manager.get_result(timeout=30).request_id == endless
        joined = manager.add_request(second)
        manager.cancel_request(endless)
        while (output := manager.get_result(timeout=30)).request_id != joined:
            assert not output.is_finished()
    assert_as_eager(model, [output], 1)


def test_full_attention_reads_in_place_with_no_mask_and_plans_once_in_a_step(monkeypatch):
    keys, updates, run, update = [], [], Plan.run, Plan.update
    monkeypatch.setattr(Plan, "update", lambda *args: updates.append(update(*args)))
    monkeypatch.setattr(Plan, "run", lambda *a, **k: keys.append(a[2]) or run(*a, **k))
    with started(build("llama")) as manager:
        manager.add_request(prompts()[3])
        assert manager.get_result(timeout=30).error is None
        processor = manager.batch_processor
    assert processor.inputs_and_outputs.attention_mask is None
    cache = processor.cache.cache_tensor.untyped_storage().data_ptr()
    # The first of the prompt's three chunks has nothing to read.
    in_place = [k.untyped_storage().data_ptr() == cache for k in keys[-24:]]
    assert in_place == [False] * 2 + [True] * 22
    assert len(updates[-12:]) == 12 and len(keys) - len(updates) == 12


def test_a_padded_step_gathers_no_more_than_its_windows(monkeypatch):
    batches.imitate_graphs(monkeypatch)
    rows, run = [], Plan.run

    def noted(plan, q, k, *args, **kwargs):
        rows.extend([len(k)] if plan.problem.window == (7, 0) else [])
        run(plan, q, k, *args, **kwargs)

    monkeypatch.setattr(Plan, "run", noted)
    generate(build("gpt_oss"), prompts((50,)), 2, use_cuda_graph=True)
    assert max(rows) == 3 * 7 + 24


def test_no_memory_is_set_aside_for_masks():
    """A mask of this many queries and keys would take 64 GiB."""
    config = batches.settings(num_blocks=16, max_batch_tokens=2**17)
    manager = build("llama").init_continuous_batching(continuous_batching_config=config)
    manager.warmup()
    assert manager.batch_processor.cache.max_batch_tokens == 2**17


def test_a_stopped_manager_frees_its_cache():
    with started(build("gpt_oss")) as manager:
        manager.add_request(prompts()[0])
        manager.get_result(timeout=30)
        cache = weakref.ref(manager.batch_processor.cache.cache_tensor)
    assert cache() is None


def test_other_attention_is_left_as_it_was():
    model = build("llama")
    ours = generate(model, prompts())
    model.set_attn_implementation("sdpa")
    theirs = generate(model, prompts())
    assert [each.generated_tokens for each in theirs] == [each.generated_tokens for each in ours]


class NoWaiting(TorchFunctionMode):
    """Fails on what would make the host wait for a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = ("item", "tolist", "nonzero", "tensor", "__bool__", "__int__", "__index__")
        assert getattr(func, "__name__", "") not in waits, f"{func} waits for the GPU"
        return func(*args, **kwargs or {})


OLD_CARDS = [
    emulated(family, cards_of(family)[0], on_request=family != "pascal") for family in CUDA_FAMILIES
]


@on([*TUNED, TRITON, *OLD_CARDS])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_each_family_serves_a_batch_under_graphs(name, target, monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, target.family)
    model = build(name, target.device).half()
    if name == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    changes = {}
    if not target.on_gpu:
        batches.imitate_graphs(monkeypatch)
        model.model.forward = within(NoWaiting(), model.model.forward)
        changes = {"use_cuda_graph": True}
    launches = counters.launches
    outputs = generate(model, prompts((37, 1, 16)), 4, **PADDING, **changes)
    assert counters.launches > launches
    vars(model.model).pop("forward", None)
    assert_as_eager(model, outputs, 3, 4, tolerance=0.15)


def within(mode, function):
    def inside(**keywords):
        with mode:
            return function(**keywords)

    return inside


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("graphs", [None, False, (False, True)])
def test_on_a_gpu_the_default_is_graphs_unless_experts_may_wait(name, graphs):
    model = build(name, "cuda").half()
    if name == "gpt_oss" and graphs:
        model.set_experts_implementation("batched_mm")
    with started(model, use_cuda_graph=graphs) as manager:
        outputs = [manager.get_result(timeout=60) for _ in manager.add_requests(prompts())]
    resolved = manager.continuous_batching_config
    expected = (name == "llama",) * 2 if graphs is None else graphs or (False, False)
    assert resolved.cuda_graph_booleans == expected
    assert resolved.use_async_batching == any(expected)
    assert_as_eager(model, outputs, 5, tolerance=0.15)


@pytest.mark.parametrize(
    ("model_type", "changes", "kernel", "cause"),
    [
        ("llama", {}, "", None),
        ("llama", {}, "torch", "torch family"),
        ("gpt_oss", {}, "", "experts"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "", "dynamic RoPE"),
    ],
)
def test_a_pascal_card_gets_graphs_unless_a_capture_would_break(
    model_type, changes, kernel, cause, monkeypatch, caplog
):
    config = config_of(model_type, **changes)
    model = tiny_model(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, "eager")
    monkeypatch.setenv(KERNEL_VARIABLE, kernel)
    monkeypatch.setattr(type(model), "device", torch.device("cuda", 0))
    monkeypatch.setattr(batching, "describe", lambda device: CARDS["sm_60"])
    given = batches.settings()
    chosen = batching.prepare(model.half(), given)
    assert chosen.use_cuda_graph == chosen.use_async_batching == (cause is None)
    assert cause in caplog.text if cause else not caplog.text
    assert given == batches.settings()
    if kernel:
        with pytest.raises(ValueError, match="cannot capture"):
            batching.prepare(model, batches.settings(use_cuda_graph=True))


def test_a_forced_family_that_cannot_serve_refuses_before_the_manager_starts(monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, "pascal")
    with pytest.raises(ValueError, match="'pascal' cannot serve"):
        generate(build("llama"), prompts())


def test_a_model_on_several_devices_is_refused():
    model = build("llama")
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match="lies on cpu and meta"):
        generate(model, prompts())


def test_a_layer_that_drops_the_steps_keywords_fails_its_requests(monkeypatch):
    """It would attend to the step's own tokens, across requests."""
    forward = transformers.AttentionInterface()["attn_backend"]
    functions = transformers.AttentionInterface._global_mapping
    model = build("llama")
    monkeypatch.setitem(functions, "attn_backend", lambda *args, **_: forward(*args))
    (output,) = generate(model, prompts((5,)))
    assert "layer 0 does not pass its keywords" in output.error


@pytest.fixture
def _unpatched():
    """The checks run again. They raise, so nothing is patched twice."""
    hooks.patch_batching()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hooks, "patch_batching", hooks.patch_batching.__wrapped__)
        yield


@pytest.mark.usefixtures("_unpatched")
def test_an_older_transformers_is_refused_by_version_and_still_generates(monkeypatch):
    monkeypatch.setattr(hooks.transformers, "__version__", "5.24.1")
    model = build("llama")
    with pytest.raises(ImportError, match=r"needs transformers 5\.25 or later, not 5\.24\.1"):
        generate(model, prompts())
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2).shape == (1, 4)


@pytest.mark.usefixtures("_unpatched")
@pytest.mark.parametrize("name", ["update", "extend_read_and_write_indices"])
def test_a_patched_name_that_is_gone_or_changed_is_named(name, monkeypatch):
    model = build("llama")
    monkeypatch.setattr(PagedAttentionCache, name, lambda self, other: None)
    with pytest.raises(
        ImportError, match=rf"has no parameter .* in .*Cache\.{name}, .*pip install"
    ):
        generate(model, prompts())
    monkeypatch.delattr(PagedAttentionCache, name)
    with pytest.raises(ImportError, match=rf"has no \S*Cache\.{name}, "):
        generate(model, prompts())


def test_a_padding_request_stores_nothing():
    table = torch.tensor([[4, 2], [-1, -1], [6, 0]], dtype=torch.int32)
    lengths = torch.tensor([17, 0, 16], dtype=torch.int32)
    assert paged._last_slots(table, lengths, 16).tolist() == [32, -1, 111]
