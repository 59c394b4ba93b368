"""The two fused steps of vLLM's DeepSeek-V3.2, for devices on which its own kernels cannot run.

They normalise, rotate and quantise a step's new keys and queries, and store the keys. These take
the same arguments, and are PyTorch ops that never wait for the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from attn_backend.integrations.vllm.caches import storage
from attn_backend.kernels.indexer import split_pages
from attn_backend.kernels.pytorch.kv.latent import encode, power_of_two_above
from attn_backend.kv import DS_MLA
from attn_backend.spec import FP8

_LARGEST_CODE = torch.finfo(FP8).max
_LEAST_PEAK = 1e-4


def fused_norm_rope(
    positions: torch.Tensor,
    q_c: torch.Tensor,
    q_gain: torch.Tensor,
    q_eps: float,
    kv_c: torch.Tensor,
    kv_gain: torch.Tensor,
    kv_eps: float,
    k_pe: torch.Tensor,
    rope_table: torch.Tensor,
    index_k: torch.Tensor | None,
    index_gain: torch.Tensor,
    index_bias: torch.Tensor,
    index_eps: float,
    index_rope_table: torch.Tensor,
    topk_indices_buffer: torch.Tensor,
    *,
    slot_mapping: torch.Tensor | None,
    indexer_slot_mapping: torch.Tensor | None,
    indexer_k_cache: torch.Tensor | None,
    mla_kv_cache: torch.Tensor | None,
    mla_kv_cache_dtype: str,
    mla_k_scale: torch.Tensor | None,
    index_rope_interleave: bool,
    skip_scale: bool = False,
    **for_other_backends: Any,
) -> torch.Tensor:
    """Returns the normalised `q_c`. While vLLM measures memory there are no caches."""
    if mla_kv_cache is not None and slot_mapping is not None:
        rotary = _rope(k_pe, rope_table[positions], interleaved=True)
        rows = torch.cat([_rms_norm(kv_c, kv_gain, kv_eps), rotary], dim=-1)
        dtype, kv_format = storage(mla_kv_cache_dtype, kv_c.dtype)
        if kv_format == DS_MLA:
            rows = encode(rows)
        elif dtype == FP8:
            assert mla_k_scale is not None
            rows = (rows if skip_scale else rows / mla_k_scale).clamp(-_LARGEST_CODE, _LARGEST_CODE)
        _store(mla_kv_cache.view(dtype), slot_mapping, rows.to(dtype))
    if index_k is not None and indexer_k_cache is not None and indexer_slot_mapping is not None:
        keys = functional.layer_norm(
            index_k.float(), index_gain.shape, index_gain.float(), index_bias.float(), index_eps
        )
        codes, scales = _quantise(_rope(keys, index_rope_table[positions], index_rope_interleave))
        code_cache, scale_cache = split_pages(indexer_k_cache)
        _store(code_cache, indexer_slot_mapping, codes)
        _store(scale_cache[..., None], indexer_slot_mapping, scales[..., None])
    return _rms_norm(q_c, q_gain, q_eps).to(q_c.dtype)


def fused_q(
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    rope_table: torch.Tensor,
    index_q: torch.Tensor | None,
    index_rope_table: torch.Tensor,
    ql_nope: torch.Tensor,
    q_scale: torch.Tensor,
    index_weights: torch.Tensor,
    softmax_scale: float,
    head_scale: float,
    *,
    has_indexer: bool,
    index_rope_interleave: bool,
    quantize_mqa: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """Returns the indexer's q, its heads' weights times q's scales, and the rotated `q_pe`."""
    assert not quantize_mqa, "our sparse layers take no FP8 queries"
    rotary = _rope(q_pe, rope_table[positions, None], interleaved=True).to(q_pe.dtype)
    if index_q is None:
        return None, None, rotary
    angles = index_rope_table[positions, None]
    codes, scales = _quantise(_rope(index_q, angles, index_rope_interleave))
    return codes, index_weights.float() * scales * (softmax_scale * head_scale), rotary


def _rms_norm(rows: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(rows.float(), gain.shape, gain.float(), eps)


def _rope(rows: torch.Tensor, angles: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Of the leading columns, as many as `angles` has: its cosines, and then its sines."""
    cos, sin = angles.float().chunk(2, dim=-1)
    rotary, rest = rows.float().tensor_split([angles.shape[-1]], dim=-1)
    axis = -1 if interleaved else -2
    x, y = rotary.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    rotated = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=axis)
    return torch.cat([rotated.flatten(-2), rest], dim=-1)


def _quantise(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = power_of_two_above(rows.abs().amax(-1).clamp(min=_LEAST_PEAK) / _LARGEST_CODE)
    return (rows / scales[..., None]).to(FP8), scales


def _store(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Padding has a slot of -1. It goes to page 0, which vLLM gives to no request."""
    slots, page_size = slots[: len(rows)].clamp(min=0), cache.shape[1]
    stored = rows[: len(slots)].contiguous().view(torch.uint8)
    cache.view(torch.uint8)[slots // page_size, slots % page_size] = stored
