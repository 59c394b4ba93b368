"""What every rank runs to test `ContextParallel`."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from attn_backend.integrations.transformers import ContextParallel
from attn_backend.parallel import RingCore, UlyssesCore, gather
from tests.hugging_face import small
from tests.hugging_face.tiny import config_of, tiny_model
from tests.training.oracle import assert_near

IDS = torch.randint(3, 97, (2, 29), generator=torch.Generator().manual_seed(1))
RIGHT = (torch.arange(29) < torch.tensor([[29], [11]])).long()
PACKED = torch.cat([torch.arange(length) for length in (17, 1, 11, 29)]).view(2, 29)
EDGES = torch.tensor([0, 17, 18, 29, 58])
BATCHES = {
    "whole": {"labels": IDS},
    "padded": {"labels": IDS.masked_fill(RIGHT == 0, -100), "attention_mask": RIGHT},
    "packed": {"labels": IDS, "position_ids": PACKED, "num_items_in_batch": torch.tensor(70)},
    "edges": {
        "labels": IDS,
        "position_ids": PACKED,
        "cu_seq_lens_q": EDGES,
        "cu_seq_lens_k": EDGES,
    },
}


def ours(name):
    model = small.build(name).train()
    model.set_attn_implementation("attn_backend")
    return model


def trains_as_one_process(name, core, batch):
    alone, model = ours(name), ours(name)
    model.gradient_checkpointing_enable()
    ContextParallel(model, core)
    loss, expected = (each(IDS, **BATCHES[batch], use_cache=False).loss for each in (model, alone))
    model(IDS[:, :9], labels=IDS[:, :9])  # A later pass must not disturb the checkpointed one.
    (loss + expected).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
    assert_near(loss, expected, 1e-5, "the loss")
    for (what, mine), exact in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert_near(mine.grad, exact.grad, 1e-3, what)


def what_cannot_be_spread_is_refused_until_it_is_removed():
    model = ours("llama").eval()
    before = model.generate(IDS, max_new_tokens=2, do_sample=False)
    parallel = ContextParallel(model)
    edges, unpacking = torch.tensor([0, 20, 58]), ours("gpt_oss")
    ContextParallel(unpacking)
    other_loss = ours("llama")
    other_loss.loss_function = lambda logits, **others: logits.square().mean()
    ContextParallel(other_loss)
    packed = partial(model, IDS, position_ids=PACKED, cu_seq_lens_q=EDGES)
    for call, message in (
        (lambda: model(IDS, attention_mask=RIGHT.flip(1)), "pad on the right"),
        (lambda: model(IDS, attention_mask=RIGHT, labels=IDS), "labels at padding"),
        (lambda: model(IDS, cu_seq_lens_q=edges, cu_seq_lens_k=edges), "disagree"),
        (lambda: packed(cu_seq_lens_k=edges), "cu_seq_lens_k and position_ids disagree"),
        (lambda: model(IDS, labels=IDS, ignore_index=3), "ignore_index=3"),
        (lambda: other_loss(IDS, labels=IDS), "loss_function of its own"),
        (lambda: model(IDS, use_cache=True), "use_cache=True"),
        (lambda: model(IDS, return_dict=False), "return_dict=False"),
        (lambda: unpacking(IDS, position_ids=PACKED), "pass cu_seq_lens_q"),
        (lambda: model(IDS, logits_to_keep=1), "logits_to_keep"),
        (lambda: model(IDS[:, :3]), "fewer than two tokens"),
        (lambda: model.generate(IDS, max_new_tokens=2), "remove"),
        (lambda: model.model(IDS), "call the whole model"),
        (lambda: ContextParallel(model), "already"),
        (lambda: ContextParallel(small.build("llama")), "attn_implementation"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    parallel.remove()
    assert torch.equal(model.generate(IDS, max_new_tokens=2, do_sample=False), before)


@torch.no_grad()
def is_equal_or_refused(model_type):
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    try:
        model = tiny_model(model_class, config_of(model_type), "attn_backend")
        expected = model(IDS, use_cache=False).logits
    except Exception:
        return  # tests/hugging_face holds these to their refusals.
    model = deepcopy(model)
    try:
        ContextParallel(model)
        logits = model(IDS).logits
    except ValueError as error:
        assert "cannot spread" in str(error)
        _say(model_type, error)
        return
    assert_near(gather(logits), expected, 1e-3, "the logits")
    _say(model_type, "is equal")


def _say(*outcome):
    if dist.get_rank() == 0:
        print(*outcome, flush=True)


def _sample():
    for name, core, batch in (
        ("gpt_oss", RingCore, "edges"),
        ("gpt_oss", UlyssesCore, "padded"),
        ("gemma2", RingCore, "whole"),
        ("gemma2", UlyssesCore, "packed"),
        ("gpt2", RingCore, "padded"),
    ):
        yield f"{name}-{core.__name__}-{batch}", partial(trains_as_one_process, name, core, batch)
    yield "refusals", what_cannot_be_spread_is_refused_until_it_is_removed
    for model_type in ("deepseek_v3", "lfm2_moe", "llama4_text"):
        yield model_type, partial(is_equal_or_refused, model_type)


SCENARIOS = {
    "sample": dict(_sample()),
    "all": {name: partial(is_equal_or_refused, name) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES},
}
