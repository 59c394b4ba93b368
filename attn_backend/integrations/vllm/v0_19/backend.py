"""The ordinary backend and layer, with what vLLM 0.19.1 asks besides and without what it lacks."""

from __future__ import annotations

from ast import literal_eval
from typing import TYPE_CHECKING, Any, ClassVar

from vllm import envs

from attn_backend.integrations.vllm import caches
from attn_backend.integrations.vllm.support import WAY_OUT, refusal
from attn_backend.integrations.vllm.v0_19 import backports, drafters
from attn_backend.integrations.vllm.versions import ON_VOLTA_RELEASE

backports.apply(backports.FOR_OUR_LAYERS)
drafters.install()

from attn_backend.integrations.vllm import backend, layer, settings  # noqa: E402  They need those.

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention

# By the argument of `validate_configuration` that asks for each.
_UNSERVED = {
    "use_mla": "MLA",
    "use_mm_prefix": "bidirectional attention within images",
}


class Backend(backend.Backend):
    accept_output_buffer = True
    # It has no way to give a cache rows of other sizes.
    supported_kv_cache_dtypes: ClassVar[list[Any]] = [
        *caches.UNQUANTISED,
        *caches.E4M3,
        caches.E5M2,
    ]

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """The shape that later releases give every backend, with K and V side by side in a row."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        if causes := [cause for argument, cause in _UNSERVED.items() if kwargs[argument]]:
            return [*(f"{cause} is not served {ON_VOLTA_RELEASE}" for cause in causes), WAY_OUT]
        return super().validate_configuration(*args, **kwargs)


class Layer(layer.Layer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if causes := _unserved_settings(self._config):
            raise refusal(f"{' or '.join(causes)} {ON_VOLTA_RELEASE}")

    def warm_up(self, layer: Attention, page_size: int) -> None:
        if layer.head_size_v != self.head_size:  # `get_kv_cache_shape` is told only K's size.
            raise refusal(f"V heads unlike K's {ON_VOLTA_RELEASE}")
        # These views would keep the cache of the memory profile alive beside the real one.
        self._kv_view_cache = None
        super().warm_up(layer, page_size)

    def do_kv_cache_update(self, *args: Any) -> None:
        if self.cached:  # This release gives an encoder's layers slots too.
            super().do_kv_cache_update(*args)


def _unserved_settings(config: VllmConfig) -> list[str]:
    parallel, speculation = config.parallel_config, config.speculative_config
    asked = {
        "VLLM_USE_V2_MODEL_RUNNER": envs.VLLM_USE_V2_MODEL_RUNNER,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        # An idle rank pads its batch with query starts that are left over from an earlier step.
        "data-parallel experts": parallel.data_parallel_size > 1,
        "dual-batch overlap": parallel.use_ubatching,
        # This release's connectors assume the cache layouts of its own backends.
        "a KV connector or KV offloading": config.kv_transfer_config is not None,
        settings.FP8_QUERIES: settings.switch(config, settings.FP8_QUERIES, False),
        "a tree of drafts": speculation is not None and _drafts_a_tree(speculation),
    }
    return [cause for cause, present in asked.items() if present]


def _drafts_a_tree(speculation: Any) -> bool:
    paths = literal_eval(speculation.speculative_token_tree or "[]")
    return len({len(path) for path in paths}) < len(paths)
