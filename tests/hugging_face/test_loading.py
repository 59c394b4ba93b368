"""Which models are refused as they load, by every way in, and what the others compute."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.masking_utils import create_causal_mask  # noqa: E402
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as FUNCTIONS  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402

from tests.hugging_face.small import assert_as_eager, build, prompts  # noqa: E402
from tests.hugging_face.tiny import config_of, tiny_config, tiny_model  # noqa: E402

OURS = {"attn_implementation": "attn_backend"}
NO_CALLER = r'none of its layers calls .*attn_implementation="eager"'


def test_bloom_is_refused_on_every_way_in(tmp_path):
    model = tiny_model(transformers.BloomForCausalLM, config_of("bloom"), "eager")
    model.save_pretrained(tmp_path)
    for load in (
        lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **OURS),
        lambda: transformers.AutoModel.from_config(config_of("bloom"), **OURS),
        lambda: transformers.BloomForSequenceClassification(config_of("bloom", **OURS)),
        lambda: model.set_attn_implementation("attn_backend"),
        lambda: model.set_attn_implementation({"": "attn_backend"}),
    ):
        with pytest.raises(ValueError, match=NO_CALLER):
            load()


@torch.no_grad()
def test_bloom_stays_causal_if_the_name_is_written_into_its_config():
    model = tiny_model(transformers.BloomForCausalLM, config_of("bloom"), "eager")
    ids = torch.tensor([[5, 6, 7], [5, 6, 9]])
    expected = model(ids).logits
    model.config._attn_implementation = "attn_backend"
    torch.testing.assert_close(model(ids).logits, expected)
    torch.testing.assert_close(expected[0, 0], expected[1, 0])


def test_a_refused_switch_leaves_the_model_as_it_was():
    model = tiny_model(transformers.DogeForCausalLM, config_of("doge"), "sdpa")
    with pytest.raises(ValueError, match="DogeAttention computes a mask or a bias"):
        model.set_attn_implementation("attn_backend")
    assert model.config._attn_implementation == "sdpa"


class Layer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config


class Own(Layer):
    def forward(self, x, mask):
        return (x @ x.mT + mask).softmax(-1) @ x


def through_interface(module, x, mask):
    attend = FUNCTIONS.get(
        module.config._attn_implementation, modeling_llama.eager_attention_forward
    )
    return attend(module, x, x, x, mask, scaling=1.0)[0].transpose(1, 2)


class ThroughHelper(Layer):
    num_key_value_groups = 1

    def forward(self, x, mask):
        return through_interface(self, x, mask)


class Inherits(ThroughHelper):
    def forward(self, x, mask):
        return 2 * super().forward(x, mask)


class Overrides(ThroughHelper):
    forward = Own.forward


class PassesBias(Layer):
    def forward(self, x, mask):
        return FUNCTIONS[self.config._attn_implementation](self, x, x, x, mask, alibi=x)[0]


class AddsBias(Layer):
    def forward(self, x, mask):
        attend = FUNCTIONS[self.config._attn_implementation]
        biased = mask + x @ x.mT
        return attend(self, x, x, x, attention_mask=biased[..., :13])[0]


class UserModel(transformers.PreTrainedModel):
    def __init__(self, config, kinds):
        super().__init__(config)
        self.layers = torch.nn.ModuleList(kind(config) for kind in kinds)
        self.post_init()

    def forward(self, x, padding):
        mask = create_causal_mask(self.config, x[:, 0], padding, None)
        for layer in self.layers:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize(
    ("kinds", "cause"),
    [
        ([Own], NO_CALLER),
        ([Overrides], NO_CALLER),
        ([ThroughHelper, PassesBias], "PassesBias passes alibi"),
        ([AddsBias], "AddsBias computes a mask or a bias"),
    ],
)
def test_a_users_class_is_judged_by_its_code(kinds, cause):
    with pytest.raises(ValueError, match=cause):
        UserModel(transformers.PreTrainedConfig(**OURS), kinds)


@pytest.mark.parametrize("kinds", [[Inherits], [ThroughHelper, Own, ThroughHelper]])
def test_a_layer_with_its_own_attention_gets_eager_attentions_mask(kinds):
    x, padding = torch.randn(3, 2, 13, 16), prompts("right")["attention_mask"]
    ours, eager = (
        UserModel(transformers.PreTrainedConfig(attn_implementation=name), kinds)(x, padding)
        for name in ("attn_backend", "eager")
    )
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_a_class_without_source_is_judged_by_its_bytecode():
    names = {"Layer": Layer, "registry": FUNCTIONS}
    exec("class Typed(Layer):\n def forward(self, x, mask): return registry['sdpa']", names)
    assert UserModel(transformers.PreTrainedConfig(**OURS), [names["Typed"]])


def two_towers(encoder, implementation):
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        config_of(encoder), config_of("bert")
    )
    return tiny_model(transformers.EncoderDecoderModel, config, implementation)


@torch.no_grad()
def test_a_part_with_its_own_attention_runs_as_in_eager_with_a_warning(caplog):
    inputs = prompts("right") | {"decoder_input_ids": prompts("none")["input_ids"][:, :5]}
    ours, eager = (
        two_towers("roformer", name)(**inputs).logits for name in ("attn_backend", "eager")
    )
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert "RoFormerSelfAttention computes attention in its own code" in caplog.text


def test_a_sub_config_is_judged_alone():
    assert two_towers("roformer", {"encoder": "eager", "decoder": "attn_backend"})
    with pytest.raises(ValueError, match=NO_CALLER):
        two_towers("roformer", {"encoder": "attn_backend", "decoder": "eager"})


@pytest.mark.parametrize(
    "name",
    ["clip", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("siglip", "altclip"))],
)
def test_vision_and_text_towers_give_eager_attentions_result(name):
    config = config_of(name)
    config.vision_config.image_size, config.vision_config.patch_size = 12, 4
    if name == "siglip":
        config.text_config.projection_size = 64
    model = tiny_model(transformers.MODEL_MAPPING[type(config)], config, "eager")
    inputs = prompts("right") | {"pixel_values": torch.randn(2, 3, 12, 12)}

    def run():
        result = model(**inputs)
        return result.vision_model_output.last_hidden_state, result.text_model_output[0]

    assert_as_eager(model, run)


@pytest.mark.exhaustive
def test_an_images_tokens_see_each_other_in_a_causal_model():
    config = tiny_config(transformers.Gemma3Config(), mm_tokens_per_image=4, image_token_index=99)
    config.vision_config.image_size, config.vision_config.patch_size = 8, 4
    model, inputs = tiny_model(transformers.Gemma3Model, config, "eager"), prompts("right")
    inputs["input_ids"][:, 1:5] = 99
    inputs |= {"token_type_ids": (inputs["input_ids"] == 99).long()}
    pixels = torch.randn(3, 3, 8, 8)
    kept = inputs["attention_mask"].bool()
    assert_as_eager(model, lambda: model(**inputs, pixel_values=pixels).last_hidden_state[kept])


@pytest.mark.parametrize("padding", ["none", "right"])
def test_is_causal_false_makes_a_decoder_bidirectional(padding):
    model, inputs = build("gemma2"), prompts(padding)
    assert_as_eager(model, lambda: model(**inputs, is_causal=False, use_cache=False).logits)
