"""Small seeded models against their own eager attention."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from attn_backend.kernels.selection import KERNEL_VARIABLE
from tests.hugging_face.plain import DEVICES
from tests.targets import CUDA_FAMILIES, TRITON, TUNED, cards_of, emulated, on

transformers = pytest.importorskip("transformers")

from tests.hugging_face.small import assert_as_eager, build, generated, prompts  # noqa: E402


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma2"])
def test_generate_gives_eager_attentions_tokens_and_logits(name, padding, cache, device):
    model, inputs = build(name, device), prompts(padding, device)
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_as_eager(model, lambda: generated(model, inputs, **options))


@on([*TUNED, TRITON, *(emulated(f, cards_of(f)[0], on_request=True) for f in CUDA_FAMILIES)])
@torch.no_grad()
def test_each_family_generates_gpt_oss_in_float16(target, monkeypatch):
    model, inputs = build("gpt_oss", target.device).half(), prompts("left", target.device)
    monkeypatch.setenv(KERNEL_VARIABLE, target.family)
    model.set_attn_implementation("attn_backend")
    tokens, logits = generated(model, inputs)

    model.set_attn_implementation("eager")
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(logits)), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    eager, exact = (
        model.to(dtype)(tokens, **whole).logits[:, -len(logits) - 1 : -1]
        for dtype in (torch.float16, torch.float32)
    )
    assert (torch.stack(logits, 1) - exact).norm() <= 2 * (eager - exact).norm()
    assert tokens[:, -len(logits) :].equal(exact.argmax(-1))


@pytest.mark.gpu
def test_each_layer_runs_on_its_own_device():
    """The hooks do what `device_map` does. With one card, the other device is the CPU."""
    other = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    model, inputs = build("gpt_oss", "cuda:0"), prompts("left", "cuda:0")

    def moved(values, device):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)

    layer = model.model.layers[1].to(other)
    layer.register_forward_pre_hook(lambda _, *given: moved(given, other), with_kwargs=True)
    layer.register_forward_hook(lambda _, given, result: moved(result, "cuda:0"))
    assert_as_eager(model, lambda: generated(model, inputs))


@pytest.mark.parametrize(
    ("device", "default"), [("cpu", "meta"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("padding", ["left", "right", "gaps", "packed", "4D"])
def test_the_default_device_does_not_matter(padding, device, default):
    model, inputs = build("gpt_oss", device), prompts(padding, device)
    position = torch.arange(13, device=device)
    if padding == "gaps":
        inputs["attention_mask"] = (position % 4 != 2).expand(3, -1)
    elif padding == "packed":
        inputs |= {"attention_mask": None, "position_ids": position[None] % 5}
    elif padding == "4D":
        inputs["attention_mask"] = torch.full((1, 1, 13, 13), -torch.inf, device=device).triu(3)

    def run():
        with torch.device(default):
            return model(**inputs, use_cache=False).logits[:, -1]

    assert_as_eager(model, run)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_a_prompt_can_come_in_chunks(padding):
    model, inputs = build("gpt_oss"), prompts(padding)
    assert_as_eager(model, lambda: generated(model, inputs, prefill_chunk_size=5))


def test_packed_sequences_do_not_see_each_other():
    model, ids = build("llama"), prompts("none")["input_ids"]
    positions = torch.cat([torch.arange(6), torch.arange(7)])[None]
    assert_as_eager(model, lambda: model(ids, position_ids=positions, use_cache=False).logits)


def test_an_additive_mask_that_changes_in_place_is_read_again():
    model, ids = build("llama"), prompts("none")["input_ids"]

    def run():
        mask = torch.full((1, 1, 13, 13), -torch.inf).triu(1)
        first = model(ids, attention_mask=mask).logits
        mask[..., 6:, :6] = -torch.inf
        return first, model(ids, attention_mask=mask).logits

    assert_as_eager(model, run)


def test_from_pretrained_takes_the_name(tmp_path):
    build("gpt_oss").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="attn_backend"
    )
    with pytest.raises(ValueError, match="attn_backend does not take output_attentions"):
        model(**prompts("none"), output_attentions=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"attention_mask": torch.rand(3, 1, 13, 13)}, "adds a bias"),
        ({"attention_mask": torch.ones(3, 4, 13, 13, dtype=torch.bool)}, "of shape"),
        ({"position_bias": torch.zeros(13, 13)}, "position_bias"),
        ({}, "dropout"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_way_out(arguments, cause):
    model = build("llama").train()
    model.set_attn_implementation("attn_backend")
    model.model.layers[0].self_attn.attention_dropout = 0.1 if cause == "dropout" else 0.0
    with pytest.raises(ValueError, match=f'{cause}.*attn_implementation="eager"'):
        model(prompts("none")["input_ids"], **arguments)
