"""One MLA layer: its two problems, its cache write and its launches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType, MLAAttentionImpl

from attn_backend.integrations.vllm.layer import FP8_CACHES
from attn_backend.integrations.vllm.mla.expanded import Prefill
from attn_backend.integrations.vllm.mla.latent import LeadingRequests
from attn_backend.integrations.vllm.support import refusal, serving_family
from attn_backend.kernels.family import Family
from attn_backend.keywords import new_lse
from attn_backend.plan import Plan
from attn_backend.spec import CacheWrite, Problem, Scoring


class Scorings(NamedTuple):
    latent: Scoring
    expanded: Scoring


@dataclass(kw_only=True)
class MlaStep(MLACommonMetadata):
    """vLLM's own fields split the step's tokens, and its KV connectors go by the base class."""

    leading: LeadingRequests
    latent: Plan | None
    expanded: Prefill | None
    scorings: Mapping[MlaLayer, Scorings]


class _Cache(NamedTuple):
    source: torch.Tensor  # vLLM's [pages, page_size, latent + rotary]
    keys: torch.Tensor  # [pages, page_size, 1, latent + rotary]
    values: torch.Tensor  # [pages, page_size, 1, latent]
    written: tuple[torch.Tensor, ...]  # `keys`, in the two parts that a write takes
    family: Family


class MlaLayer(MLAAttentionImpl[MlaStep]):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **options: object,
    ) -> None:
        """`scale` includes YaRN's factor. The model itself applies the query's low rank."""
        if asked := [name for name, value in options.items() if value is not None]:
            raise refusal(f"MLA layers with {', '.join(asked)}")
        if attn_type != AttentionType.DECODER:
            raise refusal(f"{attn_type} attention with MLA")
        config = get_current_vllm_config()
        if config.attention_config.mla_prefill_backend is not None:
            raise refusal("MLA with mla_prefill_backend, since it runs its own prefill")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_b_proj = kv_b_proj

        self._device = torch.empty(0, device=config.device_config.device).device
        self._quantized = kv_cache_dtype in FP8_CACHES
        self._latent_size = kv_lora_rank
        self._projected_sizes = [qk_nope_head_dim, v_head_dim]
        # The write kernels take two tensors, so a row with no rotary part goes in halves.
        self._written_sizes = (
            [kv_lora_rank, qk_rope_head_dim] if qk_rope_head_dim else [kv_lora_rank // 2] * 2
        )
        dtype, fp8 = torch.get_default_dtype(), current_platform.fp8_dtype()
        self._latent_problem = Problem(
            q_heads=num_heads * self.dcp_world_size,
            kv_heads=num_kv_heads,
            head_size=head_size,
            value_size=kv_lora_rank,
            q_dtype=dtype,
            kv_dtype=fp8 if self._quantized else dtype,
            out_dtype=dtype,
            page_size=config.cache_config.block_size,
            window=(-1, 0),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            latent=True,
        )
        prefill_dtype = fp8 if config.attention_config.use_prefill_query_quantization else dtype
        self.expanded_problem = Problem(
            q_heads=num_heads,
            kv_heads=num_heads,
            head_size=qk_head_dim,
            value_size=v_head_dim,
            q_dtype=prefill_dtype,
            kv_dtype=prefill_dtype,
            out_dtype=dtype,
            window=(-1, 0),
        )
        for problem in (self._latent_problem, self.expanded_problem):
            serving_family(problem, self._device)  # Refuse before any weight is loaded.

        # vLLM resets the attribute of this name when it frees a cache, as it does after profiling.
        self._kv_view_cache: _Cache | None = None

    def latent_problem(self, page_size: int) -> Problem:
        """vLLM settles the page size only after construction."""
        return replace(self._latent_problem, page_size=page_size)

    def scorings(
        self, layer: Any, latent_scales: torch.Tensor | None, request_scales: torch.Tensor | None
    ) -> Scorings:
        descale = layer._k_scale if self._quantized else None
        expanded = Scoring(softmax_scale=self.scale, request_scales=request_scales)
        latent = replace(
            expanded, request_scales=latent_scales, k_descale=descale, v_descale=descale
        )
        return Scorings(latent, expanded)

    def warm_up(self, layer: Any, page_size: int) -> None:
        """Compile the cache write, by storing no tokens in a cache of one page."""
        empty, problem = partial(torch.empty, device=self._device), self._latent_problem
        page = empty(1, page_size, self.head_size, dtype=problem.kv_dtype)
        token = empty(1, 1, self.head_size, dtype=problem.out_dtype)
        parts = token.split(self._written_sizes, dim=-1)
        self._store(self._view(page), parts, empty(0, dtype=torch.int64), layer._k_scale)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that `k_scale` is 1."""
        if kv_cache.numel() == 0:  # vLLM is measuring memory.
            return
        latent = kv_c_normed[:, None]
        parts = (latent, k_pe) if k_pe.shape[-1] else latent.chunk(2, dim=-1)
        self._store(self._cache(kv_cache), parts, slot_mapping.flatten(), k_scale)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MlaStep,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Attend on the latent cache. vLLM has folded K's projection into `q`, and applies V's."""
        assert attn_metadata.latent is not None
        if isinstance(q, tuple):
            q = torch.cat(q, dim=-1)
        tokens, heads, _ = q.shape
        out = q.new_empty(tokens, heads, self._latent_size)
        lse = None
        if self.need_to_return_lse_for_decode:
            lse = new_lse(q)
        cache, scoring = self._cache(kv_c_and_k_pe_cache), attn_metadata.scorings[self].latent
        attn_metadata.latent.run(q, cache.keys, cache.values, scoring, out=out, lse=lse)
        return out, None if lse is None else lse.T.contiguous()

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MlaStep,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """Attend on expanded keys and values: the new tokens', then the cached context's."""
        if output_scale is not None:
            raise refusal("output quantisation fused into attention")
        prefill, scoring = attn_metadata.expanded, attn_metadata.scorings[self].expanded
        assert prefill is not None
        q, out = self._for_prefill(q), output.view(len(q), self.num_heads, -1)
        lse = prefill.attend_new(q, *self._expand(kv_c_normed, k_pe), scoring, out)
        if lse is not None:
            expand = partial(self._expand_cached, k_scale)
            prefill.add_context(q, kv_c_and_k_pe_cache, expand, scoring, out, lse)

    def _expand(
        self, latent: torch.Tensor, rotary: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        projected = self.kv_b_proj(latent)[0].view(len(latent), self.num_heads, -1)
        plain, v = self._for_prefill(projected).split(self._projected_sizes, dim=-1)
        rotary = self._for_prefill(rotary).expand(-1, self.num_heads, -1)
        return torch.cat([plain, rotary], dim=-1), v

    def _expand_cached(
        self, descale: torch.Tensor, rows: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._quantized:
            rows = rows.float().mul_(descale).to(self.expanded_problem.out_dtype)
        size = self._latent_size
        return self._expand(rows[:, :size].contiguous(), rows[:, None, size:])

    def _for_prefill(self, tensor: torch.Tensor) -> torch.Tensor:
        """A checkpoint has no scales for the expanded form, so FP8 saturates at a scale of 1."""
        dtype = self.expanded_problem.q_dtype
        if tensor.dtype == dtype:
            return tensor
        largest = torch.finfo(dtype).max
        return tensor.clamp(-largest, largest).to(dtype)

    def _cache(self, kv_cache: torch.Tensor) -> _Cache:
        """Views cost microseconds each. vLLM hands over an FP8 cache in two dtypes by turns."""
        cache = self._kv_view_cache
        if (
            cache is None
            or cache.source.data_ptr() != kv_cache.data_ptr()
            or cache.source.shape != kv_cache.shape
        ):
            cache = self._kv_view_cache = self._view(kv_cache)
        return cache

    def _view(self, kv_cache: torch.Tensor) -> _Cache:
        problem = self.latent_problem(page_size=kv_cache.shape[1])
        keys = kv_cache.view(problem.kv_dtype)[:, :, None]
        return _Cache(
            source=kv_cache,
            keys=keys,
            values=keys[..., : self._latent_size],
            written=keys.split(self._written_sizes, dim=-1),
            family=serving_family(problem, self._device),
        )

    def _store(
        self,
        cache: _Cache,
        parts: tuple[torch.Tensor, ...],
        slots: torch.Tensor,
        scale: torch.Tensor,
    ) -> None:
        (first, second), (first_cache, second_cache) = parts, cache.written
        descale = scale if self._quantized else None
        cache.family.write_cache(
            CacheWrite(first, second, first_cache, second_cache, slots, descale, descale)
        )
