"""A seeded DFlash drafter for the seeded Qwen3, and what it should draft.

DFlash projects the target's hidden states to keys and values. One block of queries, the last
accepted token and then a mask token for each draft, attends to those and to the whole block.
"""

import json
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional

from tests.engine.configs import HIDDEN
from tests.engine.jobs import VOCABULARY

NAME = "qwen3-dflash"
DRAFTS = 7
MASK_TOKEN, TARGET_LAYER = 1, 0
KV_HEADS, HEAD_SIZE = 2, 96  # As in the target, so that their pages are of one size.
HEADS, THETA, EPSILON = 8, 1e4, 1e-6
WINDOWS = (24, None)  # by layer

_CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": len(WINDOWS),
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": EPSILON,
    "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
    "use_sliding_window": True,
    "sliding_window": WINDOWS[0],
    "layer_types": ["sliding_attention", "full_attention"],
    "dflash_config": {
        "mask_token_id": MASK_TOKEN,
        "target_layer_ids": [TARGET_LAYER],
        "causal": False,
    },
}
_MATRICES = {
    "self_attn.q_proj": (HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_SIZE),
    **{f"mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")},
}


@cache
def _weights():
    """Unit gain, but sharp attention whose output outweighs the mask token's embedding."""
    generator = torch.Generator().manual_seed(0)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=generator) * columns**-0.5

    ones = torch.ones(HIDDEN)
    weights = {"fc": matrix(HIDDEN, HIDDEN), "hidden_norm": ones, "norm": ones}
    for index in range(len(WINDOWS)):
        layer = {name: matrix(*shape) for name, shape in _MATRICES.items()}
        layer["self_attn.o_proj"] *= 3
        layer["self_attn.q_norm"] = torch.full((HEAD_SIZE,), 2.0)
        layer["self_attn.k_norm"] = torch.ones(HEAD_SIZE)
        layer["input_layernorm"] = layer["post_attention_layernorm"] = ones
        weights |= {f"layers.{index}.{name}": weight for name, weight in layer.items()}
    return {name: weight.bfloat16() for name, weight in weights.items()}


def save(folder):
    from safetensors.torch import save_file

    folder = Path(folder)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    weights = {f"{name}.weight": weight for name, weight in _weights().items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def record_drafts(worker):
    """A probe. Each step notes, for each request, where its block starts and what it drafted."""
    speculator = worker.model_runner.speculator
    propose = speculator.propose

    def recorded(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        if kwargs["num_speculative_tokens"] == 0:  # No request goes on, so nothing was drafted.
            return drafts
        anchors = speculator.input_buffers.positions[:: DRAFTS + 1].tolist()
        for name, anchor, tokens in zip(batch.req_ids, anchors, drafts.tolist(), strict=False):
            worker.probed_drafts.append([int(name.partition("-")[0]), anchor, tokens])
        return drafts

    speculator.propose = recorded
    graphs = speculator.query_cudagraph_manager
    replay = graphs.run_fullgraph

    def counted(descriptor):
        worker.probed_events["draft graphs"] += 1
        return replay(descriptor)

    graphs.run_fullgraph = counted
    for layer in worker.compilation_config.static_forward_context.values():
        if getattr(layer, "is_draft_layer", False):
            worker.probed_events[f"drafter on {layer.get_attn_backend().get_name()}"] += 1


@torch.no_grad()
def shortfalls(target, outcome, *, causal=False):
    """For each drafted token, how far its logit is below the best in float32.

    The target verifies every draft, so its own output would hide a drafter's wrong attention.
    """
    texts = [torch.tensor(each.prompt + each.tokens) for each in outcome.completions]
    states = [
        target(text[None], output_hidden_states=True).hidden_states[TARGET_LAYER + 1][0]
        for text in texts
    ]
    gaps = []
    for request, anchor, tokens in outcome.workers[0].drafts:
        if anchor < len(texts[request]):  # The engine may run one step beyond a request's end.
            block = torch.tensor([texts[request][anchor], *[MASK_TOKEN] * DRAFTS])
            embedded = target.get_input_embeddings()(block)
            logits = target.lm_head(_draft(states[request][:anchor], embedded, causal)[1:])
            gaps.append(logits.amax(dim=-1) - logits[range(DRAFTS), tokens])
    return torch.cat(gaps)


def _linear(name, rows):
    return functional.linear(rows, _weights()[name].float())


def _norm(name, rows):
    return functional.rms_norm(rows, rows.shape[-1:], _weights()[name].float(), EPSILON)


def _rotated(heads, positions):
    angles = positions[:, None, None] * THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    x, y = heads.chunk(2, dim=-1)
    return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()], -1)


def _draft(target_states, block, causal):
    context = _norm("hidden_norm", _linear("fc", target_states))
    positions = torch.arange(len(context) + len(block))
    ahead = positions - positions[len(context) :, None]  # [queries, keys]
    for index, window in enumerate(WINDOWS):
        layer, attention = f"layers.{index}.", f"layers.{index}.self_attn."
        rows = torch.cat([context, _norm(layer + "input_layernorm", block)])
        q, k, v = (
            _linear(f"{attention}{name}_proj", rows).unflatten(1, (-1, HEAD_SIZE)) for name in "qkv"
        )
        q = _rotated(_norm(attention + "q_norm", q), positions)[len(context) :]
        k = _rotated(_norm(attention + "k_norm", k), positions)
        visible = (ahead.abs() < (window or len(positions))) & ((ahead <= 0) | (not causal))
        out = functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (q, k, v)), attn_mask=visible, enable_gqa=True
        )
        block = block + _linear(attention + "o_proj", out.transpose(0, 1).flatten(1))
        rows = _norm(layer + "post_attention_layernorm", block)
        gate, up = (_linear(f"{layer}mlp.{name}_proj", rows) for name in ("gate", "up"))
        block = block + _linear(layer + "mlp.down_proj", functional.silu(gate) * up)
    return _norm("norm", block)
