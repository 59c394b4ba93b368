"""One MLA layer: its two problems, its cache write and its launches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType, MLAAttentionImpl

from attn_backend.integrations.vllm.base_layer import BaseLayer
from attn_backend.integrations.vllm.settings import FP8_QUERIES, switch
from attn_backend.integrations.vllm.support import gains_from_fp8, logger, refusal, serving_family
from attn_backend.keywords import new_lse
from attn_backend.serving.cache import PagedCache
from attn_backend.serving.mla.expanded import ExpandedStep
from attn_backend.serving.mla.latent import LatentRequests
from attn_backend.serving.plans import Launches
from attn_backend.spec import Problem, Scoring


@dataclass(kw_only=True)
class MlaStep(MLACommonMetadata):
    """vLLM splits the tokens by the base class's fields, and its KV connectors test for it."""

    latent_requests: LatentRequests
    latent: Launches | None
    expanded: ExpandedStep | None
    expanded_scorings: Mapping[MlaLayer, Scoring]


class MlaLayer(BaseLayer, MLAAttentionImpl[MlaStep]):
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
        super().__init__(num_heads, head_size, scale, num_kv_heads, kv_cache_dtype)
        config = self._config
        if config.attention_config.mla_prefill_backend is not None:
            raise refusal("MLA with mla_prefill_backend, since it runs its own prefill")
        self.kv_b_proj = kv_b_proj

        self._latent_size = kv_lora_rank
        self._projected_sizes = [qk_nope_head_dim, v_head_dim]
        # The write kernels take two tensors, so a row with no rotary part goes in halves.
        self._written_sizes = (
            [kv_lora_rank, qk_rope_head_dim] if qk_rope_head_dim else [kv_lora_rank // 2] * 2
        )
        dtype = self._model_dtype
        self._latent_problem = Problem(
            q_heads=num_heads * self.dcp_world_size,
            kv_heads=num_kv_heads,
            head_size=head_size,
            value_size=kv_lora_rank,
            q_dtype=dtype,
            kv_dtype=self._cache_dtype,
            out_dtype=dtype,
            page_size=config.cache_config.block_size,
            window=(-1, 0),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            latent=True,
        )
        self.expanded_problem = Problem(
            q_heads=num_heads,
            kv_heads=num_heads,
            head_size=qk_head_dim,
            value_size=v_head_dim,
            q_dtype=dtype,
            kv_dtype=dtype,
            out_dtype=dtype,
            window=(-1, 0),
        )
        if config.attention_config.use_prefill_query_quantization:
            self._quantise_prefill()
        if switch(config, FP8_QUERIES, False):
            self._quantise_latent_queries()
        self._check_served(self._latent_problem, self.expanded_problem)

    def problem(self, layer: Any, page_size: int) -> Problem:
        return replace(self._latent_problem, page_size=page_size)

    def scoring(self, layer: Any, request_scales: torch.Tensor | None) -> Scoring:
        descale = layer._k_scale if self._has_descales else None
        return Scoring(
            softmax_scale=self.scale,
            request_scales=request_scales,
            q_descale=layer._q_scale if self.supports_quant_query_input else None,
            k_descale=descale,
            v_descale=descale,
        )

    def warm_up(self, layer: Any, page_size: int) -> None:
        page = self._empty_page(page_size, self.head_size)
        self._view(page, layer._k_scale).compile_write(self._model_dtype)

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
        first, second = (latent, k_pe) if k_pe.shape[-1] else latent.chunk(2, dim=-1)
        cache = self._kept_views(kv_cache) or self._keep_views(kv_cache, k_scale)
        cache.write(first, second, slot_mapping.flatten())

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
        out = q.new_empty(tokens, heads, self._latent_size, dtype=self._model_dtype)
        lse = None
        if self.need_to_return_lse_for_decode:
            lse = new_lse(q)
        kv_cache = kv_c_and_k_pe_cache
        cache = self._kept_views(kv_cache) or self._keep_views(kv_cache, layer._k_scale)
        plan, scoring = attn_metadata.latent[self]
        plan.run(q, cache.keys, cache.values, scoring, out=out, lse=lse)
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
            raise refusal("output quantisation fused into MLA's prefill")
        prefill, scoring = attn_metadata.expanded, attn_metadata.expanded_scorings[self]
        assert prefill is not None
        q, out = self._for_prefill(q), output.view(len(q), self.num_heads, -1)
        lse = prefill.attend_new(q, *self._expand(kv_c_normed, k_pe), scoring, out)
        if lse is not None:
            expand = partial(self._expand_cached, k_scale)
            prefill.add_context(q, kv_c_and_k_pe_cache, expand, scoring, out, lse)

    def _quantise_latent_queries(self) -> None:
        """vLLM does it, as it joins the query's two parts."""
        fp8 = current_platform.fp8_dtype()
        if self._cache_dtype != fp8:
            raise ValueError(f"{FP8_QUERIES} needs an FP8 cache; add --kv-cache-dtype fp8.")
        quantised = replace(self._latent_problem, q_dtype=fp8)
        if gains_from_fp8(quantised, self._device):
            self._latent_problem, self.supports_quant_query_input = quantised, True
        else:
            logger.warning_once(
                "attn_backend leaves MLA's queries unquantised, since its kernels for this device "
                f"do not multiply the latent cache in FP8; drop {FP8_QUERIES}."
            )

    def _quantise_prefill(self) -> None:
        fp8 = current_platform.fp8_dtype()
        quantised = replace(self.expanded_problem, q_dtype=fp8, kv_dtype=fp8)
        if gains_from_fp8(quantised, self._device):
            self.expanded_problem = quantised
        else:
            logger.warning_once(
                "attn_backend leaves MLA's prefill unquantised, since its kernels for this device "
                "do not multiply in FP8; drop use_prefill_query_quantization."
            )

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
        if self._has_descales:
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

    def _kept_views(self, kv_cache: torch.Tensor) -> PagedCache | None:
        """By address, since vLLM passes an FP8 cache as bytes to some calls and FP8 to others."""
        cache = self._kv_view_cache
        if (
            cache is not None
            and cache.source.data_ptr() == kv_cache.data_ptr()
            and cache.source.shape == kv_cache.shape
        ):
            return cache
        return None

    def _keep_views(self, kv_cache: torch.Tensor, k_scale: torch.Tensor) -> PagedCache:
        self._kv_view_cache = self._view(kv_cache, k_scale)
        return self._kv_view_cache

    def _view(self, kv_cache: torch.Tensor, k_scale: torch.Tensor) -> PagedCache:
        """`kv_cache` is [pages, page_size, latent + rotary]."""
        problem = replace(self._latent_problem, page_size=kv_cache.shape[1])
        keys = kv_cache.view(problem.kv_dtype)[:, :, None]
        descale = k_scale if self._has_descales else None
        return PagedCache(
            source=kv_cache,
            keys=keys,
            values=keys[..., : self._latent_size],
            targets=keys.split(self._written_sizes, dim=-1),
            k_descale=descale,
            v_descale=descale,
            family=serving_family(problem, self._device),
        )
