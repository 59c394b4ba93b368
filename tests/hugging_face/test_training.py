"""Losses and gradients against eager attention's."""

import pytest
import torch

from attn_backend.plan import Plan
from tests.hugging_face.plain import DEVICES

transformers = pytest.importorskip("transformers")

from tests.hugging_face.small import build, prompts  # noqa: E402

EXAMPLES = [
    {"input_ids": row[:size].tolist()}
    for row, size in zip(prompts("none")["input_ids"], (13, 6, 10), strict=True)
]
QUERY, KEY = torch.arange(13)[:, None], torch.arange(13)


def right_padded(examples):
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


COLLATORS = {
    "right padding": right_padded,
    "packing": transformers.DataCollatorWithFlattening(),
    "flash keywords": transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    ),
}


def additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)[None, None]


# Every position has a label, so the outputs of padding tokens count too.
BATCHES = {
    "no mask": {},
    "right padding": {"attention_mask": prompts("right")["attention_mask"]},
    "gaps": {"attention_mask": (KEY % torch.tensor([[20], [4], [7]]) != 3).long()},
    "packed rows": {"position_ids": torch.stack([KEY, KEY % 10, KEY % 3])},
    "chunks": {"attention_mask": additive((KEY <= QUERY) & (KEY // 4 == QUERY // 4))},
    "a prefix": {"attention_mask": additive((KEY <= QUERY) | (KEY < 5))},
    "a tree": {"attention_mask": additive((KEY <= QUERY) & ((KEY < 3) | (KEY % 2 == QUERY % 2)))},
}


def loss_and_gradients(model, implementation, batch):
    model.set_attn_implementation(implementation)
    model.zero_grad()
    batch = {key: x.to(model.device) if torch.is_tensor(x) else x for key, x in batch.items()}
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


def assert_same_step(actual, expected):
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= 1e-3 * wanted.norm() + 1e-5, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_any_mask_gives_eager_attentions_loss_and_gradients(name, device):
    model, ids = build(name, device).train(), prompts("none")["input_ids"]
    for label, masking in BATCHES.items():
        print(label)
        batch = {"input_ids": ids, "labels": ids, **masking}
        expected = loss_and_gradients(model, "eager", batch)
        assert_same_step(loss_and_gradients(model, "attn_backend", batch), expected)


@pytest.mark.parametrize(
    ("name", "collator"),
    [("gemma2", "packing"), ("gemma2", "flash keywords"), ("gpt_oss", "flash keywords")],
)
def test_a_packed_batch_reaches_the_kernels_as_cu_seqlens(name, collator, monkeypatch):
    model, batch = build(name).train(), COLLATORS[collator](EXAMPLES)
    model.gradient_checkpointing_enable()
    expected = loss_and_gradients(model, "eager", right_padded(EXAMPLES))

    planned, update = [], Plan.update
    monkeypatch.setattr(Plan, "update", lambda plan, b: (planned.append(b), update(plan, b)))
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", lambda **_: pytest.fail("dense"))
    assert_same_step(loss_and_gradients(model, "attn_backend", batch), expected)
    assert len(planned) == 4  # Two layers, each run again for the backward pass
    for each in planned:
        assert each.cu_seqlens_q.tolist() == each.cu_seqlens_k.tolist() == [0, 13, 19, 29]


@pytest.mark.parametrize("mask", [None, torch.ones(1, 29), additive(torch.ones(29, 29).tril() > 0)])
def test_the_flash_keywords_alone_keep_sequences_apart(mask):
    """Eager attention ignores them. Rotary embeddings do not depend on where a sequence starts."""
    model, batch = build("llama").train(), COLLATORS["flash keywords"](EXAMPLES)
    expected = loss_and_gradients(model, "eager", batch)
    batch |= {"position_ids": None, "attention_mask": mask}
    assert_same_step(loss_and_gradients(model, "attn_backend", batch), expected)


@pytest.mark.parametrize("edges", [[0, 13, 19], [0, 19, 13, 29], [0, 6, 19, 29], None])
def test_flash_keywords_that_do_not_fit_are_refused(edges):
    batch = COLLATORS["flash keywords"](EXAMPLES)
    batch["cu_seq_lens_k"] = None if edges is None else torch.tensor(edges)
    with pytest.raises(ValueError, match="cu_seq_lens_k unless both run over the same 29 tokens"):
        loss_and_gradients(build("llama"), "attn_backend", batch)


def trainer_step(name, implementation, collator, device, folder, bf16):
    """One step of plain SGD at rate 1, so that the weights move by minus their gradients."""
    model = build(name)
    model.set_attn_implementation(implementation)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=3,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0.0,
        bf16=bf16,
        gradient_checkpointing=True,
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, COLLATORS[collator], train_dataset=EXAMPLES)
    loss = trainer.train().training_loss
    assert model.device.type == device
    return loss, before - torch.nn.utils.parameters_to_vector(model.cpu().parameters()).detach()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_trainer_in_bf16_is_as_near_to_float32_as_eager(name, collator, device, tmp_path):
    state = pytest.importorskip("accelerate.state")

    def step(implementation, collator, bf16):
        try:
            return trainer_step(name, implementation, collator, device, tmp_path, bf16)
        finally:  # accelerate keeps the device and the precision for the whole process.
            state.AcceleratorState._reset_state(reset_partial_state=True)

    # Eager attention ignores the flash keywords, and gpt-oss makes its masks without position_ids.
    peers = "right padding" if collator == "flash keywords" else collator
    exact_loss, exact = step("eager", peers, bf16=False)
    _, eager = step("eager", peers, bf16=True)
    loss, ours = step("attn_backend", collator, bf16=True)
    assert loss == pytest.approx(exact_loss, rel=0.015)
    assert (ours - exact).norm() <= 2 * (eager - exact).norm() < 0.5 * exact.norm()
