"""Every architecture gives eager attention's result, or is refused as it loads.

Each test prints its outcome, which `-rPs --show-capture=stdout` shows.
"""

import pytest
import torch
from packaging.version import Version

transformers = pytest.importorskip("transformers")

from transformers.models.auto import modeling_auto  # noqa: E402

import attn_backend.integrations.transformers  # noqa: E402, F401
from attn_backend.plan import Plan  # noqa: E402
from tests.hugging_face import batches  # noqa: E402
from tests.hugging_face.tiny import config_of, tiny_model  # noqa: E402

LISTS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# The sample that always runs, with what must become of each.
SAMPLE = {
    ("causal", "bloom"): "refused",
    ("causal", "deepseek_v3"): "equal",
    ("causal", "deepseek_v32"): "refused",
    ("causal", "doge"): "refused",
    ("causal", "gpt2"): "equal",
    ("causal", "gpt_neo"): "refused",
    ("causal", "lfm2_moe"): "equal",
    ("causal", "llama4_text"): "equal",
    ("causal", "zaya"): "equal",
    ("masked", "bert"): "equal",
    ("masked", "deberta-v2"): "refused",
    ("masked", "modernbert"): "equal",
    ("seq2seq", "bart"): "equal",
    ("seq2seq", "pegasus_x"): "equal",
}
# Convolutions or patches carry a padding token's output on to real tokens. For one that sees no
# key, eager attention averages every value, later ones included, where SDPA gives 0 as we do.
HELD_TO_SDPA = {("blt", "left"), ("recurrent_gemma", "left")}
# With no attention_mask, Moshi in transformers 5.17 makes no mask, so eager is not causal.
HELD_TO_SDPA |= {("moshi", "no mask")}

IDS = torch.randint(3, 100, (3, 13), generator=torch.Generator().manual_seed(1))
RIGHT = (torch.arange(13) < torch.tensor([[13], [6], [10]])).long()
MASKS = {"none": torch.ones_like(RIGHT), "left": RIGHT.flip(1), "right": RIGHT}


def architectures():
    for task, names in LISTS.items():
        for model_type in names:
            marks = [] if (task, model_type) in SAMPLE else [pytest.mark.exhaustive]
            yield pytest.param(task, model_type, marks=marks)


def logits(model, task, mask):
    """At the tokens that are not padding."""
    inputs, kept = {"input_ids": IDS * mask, "attention_mask": mask}, mask.bool()
    if task == "seq2seq" and model.config.is_encoder_decoder:
        kept = kept[:, 2:11]
        inputs |= {"decoder_input_ids": IDS[:, 2:11], "decoder_attention_mask": kept.long()}
    elif hasattr(model, "num_codebooks"):
        inputs["input_ids"] = inputs["input_ids"].repeat_interleave(model.num_codebooks, dim=0)
        kept = kept.repeat_interleave(model.num_codebooks, dim=0)
    elif model.config.model_type.endswith("_assistant"):
        return assistant_logits(model, mask)
    return model(**inputs).logits[:, : kept.shape[1]][kept]


def assistant_logits(model, mask):
    """One new token, on the keys and values of the model that it assists."""
    torch.manual_seed(2)
    shared = {
        layer.self_attn.layer_type: torch.randn(2, 3, 2, 13, layer.self_attn.head_dim).unbind()
        for layer in model.model.layers
    }
    return model(
        inputs_embeds=torch.randn(3, 1, 128),
        attention_mask=mask,
        position_ids=torch.full((3, 1), 12),
        shared_kv_states=shared,
    ).logits


def generated(model, cache):
    mask = MASKS["left"]
    result = model.generate(
        IDS * mask,
        attention_mask=mask,
        min_new_tokens=3,
        max_new_tokens=3,
        do_sample=False,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


def packed(model):
    positions = torch.cat([torch.arange(9), torch.arange(4)]).expand(3, -1)
    return model(IDS, position_ids=positions, use_cache=False).logits


# Not every architecture can do these, even with eager attention.
EXTRAS = {
    "packed": (packed, "no mask"),
    "dynamic cache": (lambda model: generated(model, None), "left"),
    "static cache": (lambda model: generated(model, "static"), "left"),
}


def assert_equal(actual, expected, what):
    assert expected.isfinite().all()
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error < 1e-4, f"{what}: off by {error:.2g} of the largest logit"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("task", "model_type"), list(architectures()))
@torch.no_grad()
def test_it_gives_eager_attentions_result_or_is_refused_at_load(task, model_type, monkeypatch):
    try:
        model_class = getattr(transformers, LISTS[task][model_type])
        config = config_of(model_type)
        if task == "causal" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        eager = tiny_model(model_class, config, "eager")
        expected = {padding: logits(eager, task, mask) for padding, mask in MASKS.items()}
    except Exception as error:
        if (task, model_type) in SAMPLE:
            raise
        pytest.skip(f"no tiny {model_type} runs with eager attention: {error!r}")

    try:
        model = tiny_model(model_class, config, "attn_backend")
    except ValueError as refusal:
        assert 'attn_implementation="eager"' in str(refusal)
        assert SAMPLE.get((task, model_type)) != "equal"
        print(f"{task} refused: {refusal}")
        return
    assert SAMPLE.get((task, model_type)) != "refused"

    def peer(padding):
        is_exception = (model_type, padding) in HELD_TO_SDPA
        return tiny_model(model_class, config, "sdpa") if is_exception else eager

    runs, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *args, **kwargs: runs.append(run(*args, **kwargs)))
    for padding, mask in MASKS.items():
        if (model_type, padding) in HELD_TO_SDPA:
            expected[padding] = logits(peer(padding), task, mask)
        assert_equal(logits(model, task, mask), expected[padding], f"{padding} padding")
    assert runs, "the model loaded, and never called our attention"

    compared = []
    for name, (extra, padding) in EXTRAS.items() if task != "masked" else ():
        try:
            wanted = extra(peer(padding))
        except Exception:
            continue
        assert_equal(extra(model), wanted, name)
        compared.append(name)
    print(f"{task} equal: {model_type}; also {', '.join(compared) or 'nothing'}")


BATCHED_SAMPLE = {
    "deepseek_v3": "equal",
    "diffllama": "refused",
    "gpt2": "equal",
    "mistral": "equal",
}
if Version(transformers.__version__) >= Version("5.27"):
    BATCHED_SAMPLE["gemma4_text"] = "equal"  # Its layers differ in head size.


@batches.needs_batching
@pytest.mark.usefixtures("quick_collections")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=[] if name in BATCHED_SAMPLE else [pytest.mark.exhaustive])
        for name in LISTS["causal"]
    ],
)
def test_continuous_batching_gives_eager_attentions_result_or_fails(model_type):
    inputs = batches.prompts((29, 1, 16))
    try:
        model_class = getattr(transformers, LISTS["causal"][model_type])
        # The manager applies the config's window under any attention. Moshi's own mask has none.
        config = config_of(model_type, **{"sliding_window": 64} if model_type == "moshi" else {})
        model = tiny_model(model_class, config, "attn_backend")
        outputs = batches.generate(model, inputs, 3)
        error = next((each.error for each in outputs if each.error), None if outputs else "nothing")
    except Exception as raised:
        error = repr(raised)
    if error is None:
        assert BATCHED_SAMPLE.get(model_type) != "refused"
        batches.assert_as_eager(model, outputs, 3, 3)
        print(f"batched equal: {model_type}")
    else:
        assert BATCHED_SAMPLE.get(model_type) != "equal", error
        print(f"batched refused: {model_type}: {error}")
