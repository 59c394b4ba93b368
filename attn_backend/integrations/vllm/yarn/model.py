"""Make a worker's model look up RoPE in the joined table, by rows that stand in for positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from attn_backend.integrations.vllm.scale_factor import yarn_factor
from attn_backend.serving.rope_tables import TableRows, joined_table
from attn_backend.serving.yarn import NATIVE, Yarn

_ATTRIBUTE = "rotary_emb"


class TransformersRope(nn.Module):
    """Replaces the module with which a model of transformers computes its cosines and sines."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.table: torch.Tensor
        self.register_buffer("table", table, persistent=False)

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cos, sin = self.table[position_ids].to(x.dtype).chunk(2, dim=-1)
        return torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1)


def install(worker: Any, yarn: Yarn) -> str | None:
    """Runs on every rank, before the model is compiled. Returns why it cannot be done."""
    runner, config = worker.model_runner, worker.vllm_config
    owners = [each for each in runner.get_model().modules() if _ATTRIBUTE in each._modules]
    ropes = {getattr(owner, _ATTRIBUTE) for owner in owners}
    if len(ropes) != 1:
        return f"the model has {len(ropes)} RoPE modules, and not one"
    (rope,) = ropes
    with set_current_vllm_config(config):
        replacement = _replacement(rope, yarn, config.model_config.dtype, runner.device)
    if replacement is None:
        return f"{type(rope).__name__} is not a RoPE that it knows"
    # vLLM shares a RoPE module among all models of a process, so the old one is left as it is.
    for owner in owners:
        setattr(owner, _ATTRIBUTE, replacement)
    rows = TableRows(yarn, len(runner.input_buffers.positions), runner.device)
    runner.model_state.__class__ = _giving_rows(type(runner.model_state), rows)
    return None


def _replacement(rope: Any, yarn: Yarn, dtype: torch.dtype, device: torch.device) -> Any:
    if type(rope) is RotaryEmbedding and rope.rotary_dim == rope.head_size:
        table = joined_table(yarn, rope.base, rope.rotary_dim, rope.cos_sin_cache.dtype, device)
        shape = rope.head_size, rope.rotary_dim, len(table)
        joined = RotaryEmbedding(*shape, rope.base, rope.is_neox_style, dtype, init_cache=False)
        joined.register_buffer("cos_sin_cache", table, persistent=False)
        return joined
    if type(rope).__module__.startswith("transformers.models."):
        theta = rope.config.rope_parameters["rope_theta"]
        return TransformersRope(joined_table(yarn, theta, 2 * len(rope.inv_freq), dtype, device))
    return None


def _giving_rows(model_state: Any, rows: TableRows) -> type:
    """Only the target's forward pass sees rows. Slots, samplers and drafters keep positions."""
    factors: dict[str, float] = {}  # By request, and only those that have one.

    class GivingRows(model_state):
        def add_request(self, req_index: int, new_req_data: Any) -> None:
            super().add_request(req_index, new_req_data)
            if (factor := yarn_factor(new_req_data.sampling_params)) != NATIVE:
                factors[new_req_data.req_id] = factor

        def remove_request(self, req_id: str) -> None:
            super().remove_request(req_id)
            factors.pop(req_id, None)

        def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
            names = () if factors.keys().isdisjoint(input_batch.req_ids) else input_batch.req_ids
            by_request = [factors.get(name, NATIVE) for name in names]
            step = rows.update(input_batch.positions, by_request, input_batch.query_start_loc)
            return {**super().prepare_inputs(input_batch, req_states), "positions": step}

        def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
            inputs = super().prepare_dummy_inputs(num_reqs, num_tokens)
            return {**inputs, "positions": rows.tensor[:num_tokens]}

    return GivingRows
