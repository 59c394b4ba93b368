"""Models under `torch.compile`."""

import pytest
import torch
from torch._dynamo.utils import counters

transformers = pytest.importorskip("transformers")

from tests.hugging_face.small import assert_as_eager, build, generated, prompts  # noqa: E402

exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch._dynamo.reset()
    counters.clear()


def is_ours(model):
    return model.config._attn_implementation == "attn_backend"


@pytest.mark.parametrize(
    ("name", "padding"),
    [
        ("llama", "left"),
        pytest.param("llama", "none", marks=exhaustive),
        pytest.param("llama", "right", marks=exhaustive),
    ],
)
def test_generate_compiles_its_decode_step_once(name, padding):
    """`generate` makes the mask, and hands it to the compiled model."""
    model, inputs = build(name), prompts(padding)
    compiling = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    compiling._compile_all_devices = True

    def run():
        options = {"compile_config": compiling} if is_ours(model) else {}
        return generated(model, inputs, cache_implementation="static", **options)

    assert_as_eager(model, run)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("padding", [None, pytest.param("right", marks=exhaustive)])
def test_a_decode_step_on_a_static_cache_is_one_graph(padding):
    """The compiled model makes the mask itself. Decoding after right padding leaves a gap."""
    model, inputs = build("llama"), prompts(padding or "none")
    mask = padding and torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)

    def run():
        step = torch.compile(model, fullgraph=True, backend="eager") if is_ours(model) else model
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        shared = {"attention_mask": mask, "past_key_values": cache}
        model(inputs["input_ids"], **shared)
        return [step(torch.full((3, 1), token), **shared).logits for token in range(1, 8)]

    assert_as_eager(model, run)
    assert counters["stats"]["unique_graphs"] == 1


@exhaustive
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_compiled_forward_serves_the_prompt_too(name, padding):
    model, inputs = build(name), prompts(padding)
    plain = model.forward
    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")

    def run():
        model.forward = compiled if is_ours(model) else plain
        return generated(model, inputs, cache_implementation="static")

    assert_as_eager(model, run)


@exhaustive
@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
@pytest.mark.parametrize(
    ("name", "checkpointing", "fullgraph"),
    [("gemma2", False, True), ("gemma2", False, False), ("gpt2", True, True)],
)
def test_a_compiled_training_step_gives_eager_attentions_gradients(
    name, batch, checkpointing, fullgraph
):
    model, inputs = build(name).train(), prompts("right" if batch == "padded" else "none")
    if checkpointing:
        model.gradient_checkpointing_enable()
    if batch != "padded":
        del inputs["attention_mask"]
    if batch == "packed":
        inputs["position_ids"] = torch.arange(13)[None] % 10

    @torch.enable_grad()
    def run():
        step = (
            torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
            if is_ours(model)
            else model
        )
        loss = step(**inputs, use_cache=False).logits.square().mean()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    assert_as_eager(model, run)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", ["left", pytest.param("right", marks=exhaustive)])
def test_generate_replays_its_decode_step_as_a_cuda_graph(padding):
    """`generate`'s own way to compile: Inductor, with CUDA graphs."""
    model, inputs = build("llama", "cuda").half(), prompts(padding, "cuda")
    model.set_attn_implementation("attn_backend")
    # Only one token can be chosen, so rounding cannot send the two runs different ways.
    options = {"cache_implementation": "static", "suppress_tokens": list(range(96))}
    _, expected = generated(model, inputs, **options, disable_compile=True)

    compiling = transformers.CompileConfig(fullgraph=True)
    _, logits = generated(model, inputs, **options, compile_config=compiling)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
    torch.testing.assert_close(logits, expected, rtol=0, atol=0.1)
